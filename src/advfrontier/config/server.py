"""The settings of a model that is a server on the Open Inference Protocol."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from advfrontier.config.settings import SettingGroup, YamlKey, whole

ADDRESSES = ("http://", "https://")


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(ADDRESSES)


class ServerOptions(SettingGroup):
    server_requests: Annotated[int, YamlKey(PositiveInt), whole("--server-requests", 1)] = 100_000
    """The most requests that one command sends to a server, retries included."""
    server_batch: Annotated[int, YamlKey(PositiveInt), whole("--server-batch", 1)] = 256
    """The most rows in one request to a server."""
    server_timeout: Annotated[float, YamlKey(PositiveFloat)] = 30.0
    """The seconds that a server has for one request."""
    server_retries: Annotated[int, YamlKey(NonNegativeInt), whole("--server-retries", 0, 100)] = 5
    """How often a request that failed is sent again, after ever longer waits."""
    server_token_variable: str | None = None
    """The name of the environment variable that holds the server's bearer token."""
