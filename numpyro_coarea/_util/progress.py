"""A progress bar for work that is done before the chains begin."""

from tqdm.auto import tqdm


def set_up_bar(label: str, total: int | None = None) -> tqdm:
    """It appears only if the work is long, and leaves no line behind."""
    return tqdm(total=total, desc=label, delay=2, leave=False)
