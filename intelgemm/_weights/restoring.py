"""Puts a prepared model's matrices into a store as they are."""

from intelgemm._base.progress import Progress
from intelgemm._files import manifest
from intelgemm._files.manifest import Record
from intelgemm._files.prepared import Prepared
from intelgemm._files.weight import Weight
from intelgemm._weights.parameters import Matrix, Needs, Role
from intelgemm._weights.preparing import PageCache
from intelgemm._weights.recipe import Holding, Method, Recipe
from intelgemm._weights.stores import Store
from intelgemm._weights.unrounded import Unrounded


def _record(prepared: Prepared, matrix: Matrix) -> Record:
    record = prepared.record(matrix.module, matrix.half)
    if record is None:
        raise ValueError(f"{prepared.place} was prepared with other settings, and lacks {matrix.module}")
    return record


def _holding(record: Record, weight: Weight, role: Role, recipe: Recipe) -> Holding:
    activations = recipe.activations_of(role)
    if role.is_linear:
        return Holding(Method.KEEP_GROUPS, activations, is_rotated=record.is_rotated, is_exact=True)
    if role is Role.ROUTER:
        return Holding(Method.ROUND_TWICE, activations)
    if role is Role.LATENT:
        return Holding(Method.KEEP_INT8, activations)
    if record.format == manifest.FLOATS:
        return Holding(Method.FLOAT_TABLE, activations, dtype=weight.tensor.dtype)
    return Holding(Method.KEEP_TABLE, activations)


def restored_bytes(prepared: Prepared, needs: Needs, recipe: Recipe) -> int:
    """About how much memory the matrices will take."""
    total = 0
    for matrix in needs.matrices:
        record = _record(prepared, matrix)
        weight = prepared.held(record)
        total += _holding(record, weight, matrix.role, recipe).nbytes(weight)
    return total


def restore(prepared: Prepared, needs: Needs, recipe: Recipe, store: Store, progress: Progress) -> None:
    first_readers = {norm.readers[0] for norm in needs.norms}
    page_cache = PageCache()
    for matrix in needs.matrices:
        progress(matrix.module)
        record = _record(prepared, matrix)
        divisors = prepared.array(record.norm_divisors)
        if divisors is not None:
            if matrix not in first_readers:
                raise ValueError(
                    f"{prepared.place} was prepared with other settings, and a norm before {matrix.module}"
                )
            store.norm_divisors[matrix] = divisors
        weight = prepared.held(record)
        holding = _holding(record, weight, matrix.role, recipe)
        store.add(
            matrix,
            Unrounded(
                weight=weight,
                holding=holding,
                bias=prepared.array(record.bias),
                balance=prepared.balance(record),
                leaves_page_cache=True,
            ),
        )
        page_cache.note(weight.tensor, is_read=store.is_done(matrix))
    store.wait()
    page_cache.drop_files()
