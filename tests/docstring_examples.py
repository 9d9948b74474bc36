"""A plug-in for pytest: only a module with doctests is imported for them, so that none needs an extra."""


def pytest_ignore_collect(collection_path):
    is_module = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return (is_module and ">>> " not in collection_path.read_text("utf-8")) or None
