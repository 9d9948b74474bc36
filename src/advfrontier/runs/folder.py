"""The run folder: where each part of a run lives."""

from contextlib import suppress
from pathlib import Path

from advfrontier.errors import InputError
from advfrontier.runs.manifest import MANIFEST, Manifest
from advfrontier.runs.store import Store

_DIGITS = 12


class RunFolder(Store):
    def inputs_file(self, shard: int) -> Path:
        """The shard's clean inputs, labels and logits."""
        return self.path / "shards" / f"{shard:06d}.inputs.safetensors"

    def unit_file(self, shard: int, norm: str) -> Path:
        """The shard's results in one norm."""
        return self.path / "shards" / f"{shard:06d}.{norm}.safetensors"

    def partial_file(self, shard: int, norm: str) -> Path:
        """What a unit had found when time ran out. It is only ever reported, never continued."""
        return self.path / "shards" / f"{shard:06d}.{norm}.partial.safetensors"

    def probes_file(self, norm: str) -> Path:
        """What the challengers have found. It is deleted once that has been entered in the units."""
        return self.path / "shards" / f"probes.{norm}.safetensors"

    def result_file(self, shard: int, norm: str) -> Path:
        """The unit, or what there is of it."""
        whole, partial = self.unit_file(shard, norm), self.partial_file(shard, norm)
        return partial if partial.exists() and not whole.exists() else whole

    def certificate_file(self, shard: int, norm: str, method: str) -> Path:
        """The radii that one method has proved for the shard."""
        return self.path / "certificates" / f"{shard:06d}.{norm}.{method}.safetensors"

    @property
    def smoothing_file(self) -> Path:
        """What the smoothed classifier is. Its files are independent of the run's."""
        return self.path / "smoothing" / "settings.json"

    def votes_file(self, shard: int) -> Path:
        return self.path / "smoothing" / f"{shard:06d}.votes.safetensors"

    @property
    def hardening_file(self) -> Path:
        """The distances with some columns immutable."""
        return self.path / "hardening" / "results.safetensors"

    def search_folder(self, results: str, columns: str) -> "RunFolder":
        """The run of one of those searches, by the digests of this run's results and of its columns."""
        return RunFolder(self.hardening_file.with_name(f"{results[:_DIGITS]}-{columns[:_DIGITS]}"))

    def searches(self) -> list["RunFolder"]:
        digest = "[0-9a-f]" * _DIGITS
        return [RunFolder(path) for path in sorted(self.hardening_file.parent.glob(f"{digest}-{digest}"))]

    def remove_searches(self, but_of: str = "") -> None:
        """Except those that were made for the results with this digest."""
        for search in self.searches():
            if search.path.name[:_DIGITS] != but_of[:_DIGITS]:
                search.clear()
                (search.path / ".lock").unlink(missing_ok=True)
                for path in (search.path / "certificates", search.path):
                    with suppress(OSError):
                        path.rmdir()

    def files(self) -> list[Path]:
        """All that the run consists of."""
        found = [*self.path.glob("*.json"), *self.path.glob("*/[!.]*")]
        own = [file for file in found if file.is_file() and self.owns(file)]
        return own + [file for search in self.searches() for file in search.files()]

    def owns(self, file: Path) -> bool:
        """Whether writing to this file would harm the run."""
        root, file = self.path.resolve(), file.resolve()
        parts = ("manifest.json", "review.json", "shards", "certificates", "smoothing", "hardening")
        return any(file.is_relative_to(root / part) for part in parts)

    def clear(self) -> None:
        """Delete the run, and nothing else that lies here. The manifest goes last, as the rest needs it."""
        records = (
            "shards/[0-9]*.*.safetensors",
            "shards/probes.*.safetensors",
            "certificates/[0-9]*.safetensors",
        )
        self.remove_searches()
        for pattern in (*records, "hardening/results.safetensors", "review.json", MANIFEST.name):
            for file in list(self.path.glob(pattern)):
                file.unlink()
        with suppress(OSError):
            (self.path / "shards").rmdir()

    def remove_conclusions(self) -> None:
        """The review and the proofs. A smoothed classifier's votes do not rest on the manifest."""
        for file in (self.path / "review.json", *self.path.glob("certificates/[0-9]*.safetensors")):
            file.unlink(missing_ok=True)

    def existing_manifest(self) -> Manifest | None:
        """The manifest, or None if a new run may start here."""
        return self.read(MANIFEST)

    def manifest(self) -> Manifest:
        """The manifest, or an error that says what the folder holds instead."""
        if manifest := self.existing_manifest():
            return manifest
        if self.smoothing_file.exists():
            raise InputError(
                f"{self.path} holds a smoothed classifier's certificates, and no distances. Export them as "
                "csv or json, or name the folder that `evaluate` was given as --out."
            )
        if inner := sorted(self.path.glob("*/manifest.json")):
            runs = " ".join(str(file.parent) for file in inner[:4])
            raise InputError(f"{self.path} has no manifest.json, but holds runs. Name those, as in {runs}.")
        cause = "has no manifest.json" if self.path.exists() else "does not exist"
        raise InputError(f"{self.path} {cause}. Name the folder that `evaluate` was given as --out.")

    def write_manifest(self, manifest: Manifest) -> None:
        self.write(MANIFEST, manifest)
