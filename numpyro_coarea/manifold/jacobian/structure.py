"""From a sparsity pattern to the cheapest layout that it allows."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.manifold.jacobian.sparse_layout import Core, SparseLayout

_MAX_BORDER = 256
_MAX_WIDTH = 256  # rows in a block or a band, and entries in a row of the core
MIN_BAND = 8  # narrower blocks make the scan longer, but the factor smaller
_MAX_ENTRIES = 50_000_000


def sparse_layout(
    pattern: sparse.csr_array, num_lifted: int, min_band: int = MIN_BAND
) -> SparseLayout | None:
    """The smallest layout over a few ideas of which rows and columns count as dense."""
    per_row, per_column = pattern.sum(axis=1), pattern.sum(axis=0)
    borders = {
        (tuple(np.flatnonzero(per_row > limit)), tuple(np.flatnonzero(per_column > limit)))
        for limit in (8, 24, _MAX_WIDTH)
    }
    if len(per_row) <= 2 * _MAX_BORDER:
        borders.add((_overlapping_rows(pattern), ()))
    layouts = [
        _layout(pattern, num_lifted, np.array(rows, int), np.array(columns, int), min_band)
        for rows, columns in sorted(borders)
        if len(rows) + len(columns) <= _MAX_BORDER
    ]
    return min(filter(None, layouts), key=lambda layout: layout.size(num_lifted), default=None)


def _overlapping_rows(pattern: sparse.csr_array) -> tuple:
    """Those that leave the rest with no latent in common, as one margin of a table does."""
    return tuple(np.flatnonzero(coloured(sparse.csr_array(pattern.T))))


def _layout(
    pattern: sparse.csr_array,
    num_lifted: int,
    shared_rows: np.ndarray,
    shared_columns: np.ndarray,
    min_band: int,
) -> SparseLayout | None:
    num_rows, num_latents = pattern.shape
    is_local = np.isin(np.arange(num_latents), shared_columns, invert=True)
    local = sparse.csr_array(pattern * is_local)
    local.eliminate_zeros()
    # The core needs full rank by itself, so a hard row with no latent of its own joins the border.
    hard = np.setdiff1d(np.arange(num_rows - num_lifted), shared_rows)
    unmatched = hard[csgraph.maximum_bipartite_matching(local[hard], perm_type="column") < 0]
    shared_rows = np.union1d(shared_rows, unmatched)
    core_rows = np.setdiff1d(np.arange(num_rows), shared_rows)
    local = local[core_rows]
    if local.nnz == 0 or len(shared_rows) > _MAX_BORDER:
        return None

    colours = coloured(local)
    num_colours = colours.max() + 1 + len(shared_columns)
    colours[shared_columns] = np.arange(num_colours - len(shared_columns), num_colours)
    row, column = local.nonzero()
    owners = np.full((len(core_rows), num_colours), -1)
    owners[row, colours[column]] = column
    owners[:, colours[shared_columns]] = shared_columns

    def core(num_noisy: int) -> Core | None:
        noise_index = core_rows - (num_rows - num_noisy)
        (noisy,) = np.nonzero(noise_index >= 0)
        return _core(
            np.concatenate([row, noisy]),
            np.concatenate([column, num_latents + noise_index[noisy]]),
            np.concatenate([row * num_colours + colours[column], owners.size + noise_index[noisy]]),
            shape=(len(core_rows), num_latents + num_noisy),
            source_of_one=owners.size + num_noisy,
            min_band=min_band,
        )

    lifted, damped = core(num_lifted), core(num_rows)
    if lifted is None or damped is None:
        return None
    indices = map(Indices, (colours, owners, core_rows, shared_rows, shared_columns))
    return SparseLayout(*indices, lifted, damped, num_lifted)  # type: ignore[call-arg, arg-type]


def coloured(pattern: sparse.csr_array) -> np.ndarray:
    """Greedily give different colours to columns that meet in a row."""
    meets = sparse.csr_array(pattern.T @ pattern)
    colours = np.full(pattern.shape[1], -1)
    for column, neighbours in enumerate(np.split(meets.indices, meets.indptr[1:-1])):
        taken = set(colours[neighbours].tolist())
        colours[column] = next(c for c in range(len(taken) + 1) if c not in taken)
    return colours


def _core(
    row: np.ndarray,
    column: np.ndarray,
    source: np.ndarray,
    shape: tuple,
    source_of_one: int,
    min_band: int,
) -> Core | None:
    """Arrange the entries (row, column, source) in independent blocks, or else along a band."""
    pattern = sparse.csr_array((np.ones(len(row), bool), (row, column)), shape=shape)
    gram = sparse.csr_array(pattern @ pattern.T)
    _, group_of_row = csgraph.connected_components(gram, directed=False)
    sizes = np.bincount(group_of_row)
    is_banded = sizes.max() > _MAX_WIDTH // 4 or sizes.max() > 4 * sizes.mean() + 4
    if is_banded:
        place = np.argsort(csgraph.reverse_cuthill_mckee(gram, symmetric_mode=True))
        height = max(np.abs(np.subtract(*place[np.array(gram.nonzero())])).max(), min_band)
        group_of_row, place_of_row = np.divmod(place, height)
    else:
        height, place_of_row = sizes.max(), _place_within(group_of_row)
    rows = np.full((group_of_row.max() + 1, height), -1)
    rows[group_of_row, place_of_row] = np.arange(shape[0])

    # Each padding row gets a unit entry in a column of its own, which changes nothing.
    used, entry_column = np.unique(column, return_inverse=True)
    group_of_column = np.full(len(used), len(rows))
    np.minimum.at(group_of_column, entry_column, group_of_row[row])
    padding_group, padding_place = np.nonzero(rows < 0)
    places = _place_within(np.concatenate([group_of_column, padding_group]))
    place_of_column, padding_column = np.split(places, [len(used)])
    width = places.max() + 1
    if height > _MAX_WIDTH or 2 * rows.size * width > _MAX_ENTRIES:
        return None
    columns = np.full((len(rows), width), -1)
    columns[group_of_column, place_of_column] = used
    slots = np.full(shape[1], -1)
    slots[used] = group_of_column * width + place_of_column

    sources = np.full((len(rows), height * (2 if is_banded else 1), width), -1)
    group = group_of_column[entry_column]
    depth = (group_of_row[row] - group) * height + place_of_row[row]
    sources[group, depth, place_of_column[entry_column]] = source
    sources[padding_group, padding_place, padding_column] = source_of_one
    row_slots = group_of_row * height + place_of_row
    return Core(bool(is_banded), *map(Indices, (sources, rows, row_slots, columns, slots)))


def _place_within(groups: np.ndarray) -> np.ndarray:
    """Number the members of each group from zero."""
    order = np.argsort(groups, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places
