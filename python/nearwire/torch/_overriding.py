"""What a user's subclass of a dataset has replaced, which a batched read must not pass by."""


def overrides(dataset: object, ours: type, *methods: str) -> bool:
    """Whether the dataset's class has replaced any of these methods of `ours`."""
    return any(getattr(type(dataset), name) is not getattr(ours, name) for name in methods)


def makes_samples_singly(dataset: object, ours: type, *methods: str) -> bool:
    """Whether it has its own way to one sample, among `methods`, and none to a list of them."""
    return overrides(dataset, ours, *methods) and not overrides(dataset, ours, "__getitems__")
