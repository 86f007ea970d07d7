"""The long tail: tables of ops that keep sequences apart as long as they keep off the batch dim.

On dense dims they run on the values. On the ragged dim they run once for each distinct length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.boundary import like, noted_as_copy, rows_of, unwrap, wrap_view
from njt.coordinates import coordinates
from njt.errors import Unsupported
from njt.grouping import Dims, run_by_length
from njt.internals import Op
from njt.routing import bind, function_rule, located, map_tensors, rule, tensors_in
from njt.sizes import wrap_dims
from njt.tensor import JaggedTensor

aten = torch.ops.aten

# They work along their `dim` or `dims`, or along all dims if they are given none.
ALONG_DIMS = """
    sort argsort topk kthvalue median.dim nanmedian.dim mode quantile nanquantile cummax cummin cumprod
    logcumsumexp glu rot90 gradient trapezoid trapz cumulative_trapezoid cross linalg_cross
    linalg_matrix_norm fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft fft_fft2 fft_ifft2 fft_rfft2
    fft_irfft2 fft_hfft2 fft_ihfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_hfftn fft_ihfftn fft_fftshift
    fft_ifftshift
"""
# They work on their last so many dims.
LAST_DIMS = {
    1: """
        avg_pool1d max_pool1d max_pool1d_with_indices adaptive_avg_pool1d adaptive_max_pool1d linalg_vander
        searchsorted multinomial
    """,
    2: """
        avg_pool2d max_pool2d max_pool2d_with_indices adaptive_avg_pool2d adaptive_max_pool2d
        conv_transpose1d cdist linalg_det det logdet slogdet linalg_slogdet linalg_inv linalg_inv_ex inverse
        linalg_pinv pinverse linalg_cholesky linalg_cholesky_ex cholesky_inverse cholesky_solve linalg_qr
        geqrf linalg_svd svd linalg_svdvals linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_lu
        linalg_lu_factor linalg_lu_factor_ex lu_unpack linalg_lu_solve lu_solve linalg_ldl_factor
        linalg_ldl_factor_ex linalg_ldl_solve linalg_solve linalg_solve_ex linalg_solve_triangular
        triangular_solve linalg_matrix_power matrix_power linalg_matrix_exp matrix_exp linalg_matrix_rank
        linalg_cond linalg_householder_product ormqr _lu_with_info col2im linalg_lstsq
    """,
    3: """
        avg_pool3d max_pool3d max_pool3d_with_indices adaptive_avg_pool3d adaptive_max_pool3d conv2d
        conv_transpose2d pixel_shuffle pixel_unshuffle im2col
    """,
    4: """
        conv3d conv_transpose3d
    """,
}
# They work on all dims but the first.
AFTER_FIRST = """
    group_norm instance_norm feature_dropout feature_alpha_dropout channel_shuffle grid_sampler convolution
    grid_sampler_2d grid_sampler_3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
# Along merged B*T, these give an element for each that they take, and those give a few.
_KEEP_PLACES = (aten.sort, aten.argsort, aten.cumsum, aten.cumprod, aten.cummax, aten.cummin)
_CHOOSE = (aten.topk, aten.kthvalue, aten.median, aten.nanmedian, aten.mode)
# Dense arguments that all sequences share, whatever their shapes.
_PARAMETERS = ("weight", "bias", "q", "window", "running_mean", "running_var", "spacing")


def _first_jagged(arguments: Any) -> JaggedTensor:
    return next(each for each in tensors_in(arguments) if isinstance(each, JaggedTensor))


def _is_only_operand(x: JaggedTensor, given: dict[str, Any]) -> bool:
    return all(each is x for name in given.keys() - set(_PARAMETERS) for each in tensors_in(given[name]))


def by_length(op: Callable[..., Any], given: dict[str, Any], worked: Sequence[int]) -> Any:
    """Dense operands are split among the sequences. `worked` are the dims that the op works on."""
    x = _first_jagged(given)
    layout, rows, _ = x._frame
    if layout.batch in worked:
        raise Unsupported("it would mix rows of different sequences")
    split: dict[str, Dims] = {}
    for name, each in given.items():
        if isinstance(each, Tensor) and not isinstance(each, JaggedTensor) and name not in _PARAMETERS:
            shift = max(each.dim() - layout.ndim, 0)
            batch, ragged = layout.batch + shift, layout.ragged + shift
            if each.dim() >= layout.ndim and each.shape[batch] in (1, rows.batch):
                spread = each.expand(*each.shape[:batch], rows.batch, *each.shape[batch + 1 :])
                given = {**given, name: spread}
                cropped = layout.ragged not in worked and each.shape[ragged] == rows.max_length
                split[name] = (batch, ragged if cropped else None)
            elif each.dim() > len(worked):
                raise Unsupported(f"its dense argument `{name}` does not have the batch's leading dims")
    return run_by_length(op, given, split)


@rule(ALONG_DIMS)
def along_dims(op: Op, *args: Any, **kwargs: Any) -> Any:
    given = bind(op, args, kwargs)
    x, key = _first_jagged(given), "dims" if "dims" in given else "dim"
    layout, chosen = x._frame.layout, given.get(key)
    if chosen is None and given.get("s") is not None:
        chosen = range(-len(given["s"]), 0)
    dims = wrap_dims(chosen, layout.ndim)
    if _is_only_operand(x, given) and chosen not in (None, []) and not isinstance(given.get("q"), Tensor):
        if all(layout.is_dense(dim) for dim in dims):
            stored = layout.value_dims(dims)
            given = map_tensors(lambda each: rows_of(x) if each is x else each, given)
            result = op(**{**given, key: stored[0] if isinstance(chosen, int) else stored})
            kept = {x._values.dim(): layout, x._values.dim() - len(dims): layout.without(dims)}
            return map_tensors(lambda each: like(x, each, kept[each.dim()]), result)
        if isinstance(chosen, int) and layout.dims[dims[0]] in ("bt", "btd"):
            return _along_tokens(op, x, dims[0], given)
    return by_length(op, given, dims)


def _along_tokens(op: Op, x: JaggedTensor, dim: int, given: dict[str, Any]) -> Any:
    """Along merged B*T the real elements are one sequence, in the order in which they are stored."""
    layout = x._frame.layout
    inner = layout.value_dims([dim])
    keeps_places = op.overloadpacket in _KEEP_PLACES
    if dim != 0 or x._frame.columns is not None or not (keeps_places or op.overloadpacket in _CHOOSE):
        raise Unsupported("it would mix rows of different sequences")
    values = unwrap(x)
    result = op(**{**given, "self": values.flatten(0, len(inner))})
    outputs = list(tensors_in(result))
    if len(outputs) == 2 or op.overloadpacket is aten.argsort:
        places = unwrap(coordinates(x, [dim])).flatten(0, len(inner))
        index = outputs[-1]
        kept_dim = index.dim() == places.dim()
        outputs[-1] = places.gather(0, index) if kept_dim else places.gather(0, index[None])[0]
    if keeps_places:
        outputs = [like(x, each.view(values.shape)) for each in outputs]
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)


def on_last_dims(count: int | None, op: Op, *args: Any, **kwargs: Any) -> Any:
    return _on_last_dims(count, op, bind(op, args, kwargs))


def _on_last_dims(count: int | None, op: Callable[..., Any], given: dict[str, Any]) -> Any:
    x = _first_jagged(given)
    layout = x._frame.layout
    first = 1 if count is None else max(layout.ndim - count, 0)
    if _is_only_operand(x, given) and layout.dense_from(first):
        # With a stand-in for the batch dim, the op sees the rank that it would on the padded tensor.
        extra = (None,) * max(layout.ndim - x._values.dim(), 0)
        result = op(**map_tensors(lambda each: rows_of(x)[extra] if each is x else each, given))
        return map_tensors(lambda each: _leading_kept(x, each[(0,) * len(extra)]), result)
    return by_length(op, given, range(first, layout.ndim))


def _leading_kept(x: JaggedTensor, values: Tensor) -> JaggedTensor:
    return like(x, values, x._frame.layout.with_value_rank(values.dim()))


for _count, _names in LAST_DIMS.items():
    rule(_names)(functools.partial(on_last_dims, _count))


@rule(AFTER_FIRST)
def after_first(op: Op, *args: Any, **kwargs: Any) -> Any:
    given = bind(op, args, kwargs)
    if given.get("running_mean") is not None and given["use_input_stats"]:
        raise Unsupported("it would update the running statistics once for each distinct length")
    if given.get("train") is False or given.get("p") == 0:
        return given["input"]
    return on_last_dims(None, op, *args, **kwargs)


# These work out sizes in Python, and must do it from each sequence's own length.
SIZED_IN_PYTHON: dict[int | None, str] = {
    1: "max_unpool1d",
    2: "adaptive_avg_pool2d adaptive_max_pool2d adaptive_max_pool2d_with_indices max_unpool2d "
    "fractional_max_pool2d fractional_max_pool2d_with_indices",
    3: "adaptive_avg_pool3d adaptive_max_pool3d adaptive_max_pool3d_with_indices max_unpool3d "
    "fractional_max_pool3d fractional_max_pool3d_with_indices",
    None: "interpolate",
}


def _sized_in_python(count: int | None, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def run(**given: Any) -> Any:
        positional = [given.pop(str(i)) for i in range(len(args))]
        return function(*positional, **given)

    with located(function.__name__, args, kwargs):
        return _on_last_dims(count, run, {**{str(i): each for i, each in enumerate(args)}, **kwargs})


for _last, _names in SIZED_IN_PYTHON.items():
    function_rule(*(getattr(F, each) for each in _names.split()))(functools.partial(_sized_in_python, _last))
function_rule(torch.stft, torch.istft)(functools.partial(_sized_in_python, None))


@rule("unfold")
def unfold(op: Op, x: JaggedTensor, dim: int, size: int, step: int) -> Tensor:
    layout = x._frame.layout
    (dim,) = wrap_dims(dim, layout.ndim)
    if layout.is_dense(dim):
        windows = op(unwrap(x), layout.value_dim(dim), size, step)
        return wrap_view(x, windows, x._frame.laid_out(layout.insert(layout.ndim)))
    return by_length(op, bind(op, (x, dim, size, step), {}), [dim])


@rule("diagonal linalg_diagonal diag_embed")
def diagonal(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(op, args, kwargs)
    x = _first_jagged(given)
    layout = x._frame.layout
    if op is aten.diag_embed.default:
        return by_length(op, given, [layout.ndim - 1])
    dims = wrap_dims([given["dim1"], given["dim2"]], layout.ndim)
    if not all(layout.is_dense(dim) for dim in dims):
        return noted_as_copy(x, "diagonal()", lambda: by_length(op, given, dims))
    values = torch.diagonal(unwrap(x), given["offset"], *layout.value_dims(dims))
    return wrap_view(x, values, x._frame.laid_out(layout.without(dims).insert(layout.ndim - 2)))
