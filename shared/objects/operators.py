"""The operators that a node carries out on objects. Any other name is refused there.

Left out on purpose: whatever touches files or storage, returns memory that was never written (`empty`, `resize_`,
`as_strided`), takes a function, or turns a tensor into a Python value.

An operator's name starts with its namespace:

    torch.add, Tensor.add_, functional.relu, linalg.svd    torch's own functions and methods
    operator.add, operator.iadd, operator.getitem          Python's operators
    get.grad, set.grad                                     reading and setting a tensor's attribute
    aten.add.Tensor                                        a kernel, in a traced function
"""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.nn import functional

from fedmq.shared.errors import PolicyError
from fedmq.shared.text import visible

NOT_ALLOWED = "is not among the operators that nodes allow. Write it with others, or use a plan."


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FACTORIES = _words("tensor zeros ones full eye arange linspace rand randn randint randperm")
# Each is allowed as a function of torch, as a method, and as a method in place, where torch has those.
_MATH = _words("""
    abs acos add addcdiv addcmul addmm addmv all amax amin aminmax any argmax argmin argsort argwhere asin atan atan2
    backward baddbmm bernoulli bfloat16 bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bmm bool broadcast_tensors broadcast_to byte cat cdist ceil chunk clamp clamp_max
    clamp_min clip clone column_stack concat conj contiguous copy corrcoef cos cosh count_nonzero cov cross cummax
    cummin cumprod cumsum detach diag diag_embed diagonal diff div dot double einsum eq erf exp expand expand_as expm1
    fill flatten flip float floor floor_divide fmod full_like gather ge gt half histc hstack index_add index_put
    index_select int isclose isfinite isinf isnan kthvalue le lerp log log10 log1p log2 log_softmax logaddexp
    logcumsumexp logical_and logical_not logical_or logical_xor logit logsumexp long lt masked_fill masked_select matmul
    max maximum mean median min minimum mm mode movedim mul multinomial mv nan_to_num nanmean nansum narrow ne neg
    new_full new_ones new_zeros nonzero norm normal ones_like outer permute pow prod quantile rand_like randn_like
    reciprocal relu remainder repeat repeat_interleave requires_grad reshape reshape_as roll round rsqrt rsub scatter
    scatter_add select short sigmoid sign sin sinh softmax sort split sqrt square squeeze stack std std_mean sub sum
    swapaxes t take tan tanh tensordot tile to topk trace transpose tril triu true_divide trunc type_as unbind unflatten
    uniform unique unsqueeze var var_mean view view_as vstack where zero zeros_like
""")
_LAYERS = _words("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d avg_pool1d
    avg_pool2d avg_pool3d batch_norm bilinear binary_cross_entropy binary_cross_entropy_with_logits conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross_entropy dropout dropout1d dropout2d
    dropout3d elu embedding gelu glu group_norm hardsigmoid hardswish hardtanh huber_loss instance_norm interpolate
    kl_div l1_loss layer_norm leaky_relu linear log_softmax logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss
    nll_loss normalize one_hot pad pairwise_distance prelu relu relu6 rms_norm scaled_dot_product_attention selu sigmoid
    silu smooth_l1_loss softmax softplus softsign tanh unfold
""")
_LINALG = _words("cholesky det eigh inv matrix_norm norm pinv qr solve svd svdvals vector_norm")
# The kernels that tracing turns the above into. A graph may use each overload that has a kernel and no `out`.
_TRACED = _MATH - {"backward", "requires_grad", "to"} | _words("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _log_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training
    _prelu_kernel _safe_softmax _scaled_dot_product_flash_attention_for_cpu _softmax _to_copy _unsafe_view
    adaptive_max_pool2d alias arange avg_pool2d avg_pool3d binary_cross_entropy binary_cross_entropy_with_logits
    constant_pad_nd convolution elu embedding eye full gelu glu hardsigmoid hardswish hardtanh huber_loss index
    leaky_relu linalg_vector_norm log_sigmoid_forward max_pool2d_with_indices max_pool3d_with_indices mish mse_loss
    native_batch_norm native_dropout native_group_norm native_layer_norm nll_loss2d_forward nll_loss_forward ones rand
    randn scalar_tensor silu slice smooth_l1_loss softplus split_with_sizes unsafe_split zeros
    _cdist_forward _euclidean_dist linspace randint randperm reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")
BINARY = _words("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
COMPARISONS = _words("eq ne lt le gt ge")
UNARY = _words("neg pos abs invert")
ATTRIBUTES = _words("grad data T mT real imag requires_grad is_leaf retains_grad grad_fn")
SETTABLE = _words("grad requires_grad")
# With the first of its arguments that is named here, each of these changes the others.
_UPDATES = {
    "functional.batch_norm": ("training", "running_mean", "running_var"),
    "functional.instance_norm": ("use_input_stats", "running_mean", "running_var"),
    "functional.embedding": ("max_norm", "weight"),
}
# These may give several tensors. How many is known only once they have run.
SEVERAL = _words("""
    adaptive_max_pool1d adaptive_max_pool2d aminmax broadcast_tensors chunk cummax cummin eigh kthvalue max max_pool1d
    max_pool2d max_pool3d median min mode nonzero qr sort split std_mean svd topk unbind unique var_mean where
""")


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """`one_hot` without reading the values. torch's own reads them even when it is told the number of classes."""
    if num_classes < 0:
        return functional.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _setter(name: str) -> Callable[..., None]:
    return lambda tensor, value, /: setattr(tensor, name, value)


def _name_of_grad_fn(tensor: torch.Tensor) -> str | None:
    return tensor.grad_fn.name() if tensor.grad_fn else None


@cache
def public() -> dict[str, Callable[..., object]]:
    """Each of torch's own functions and methods that is allowed, by name."""
    in_place = {f"{name}_" for name in _MATH}
    namespaces = {
        "torch": (torch, FACTORIES | _MATH),
        "Tensor": (torch.Tensor, _MATH | in_place),
        "functional": (functional, _LAYERS),
        "linalg": (torch.linalg, _LINALG),
    }
    found = {}
    for prefix, (namespace, names) in namespaces.items():
        for name in sorted(names):
            function = getattr(namespace, name, None)
            if callable(function) and not isinstance(function, type):
                found[f"{prefix}.{name}"] = function
    return found


@cache
def _table() -> dict[str, Callable[..., object]]:
    """Every allowed operator but the kernels, by name."""
    python = [*BINARY, *(f"i{name}" for name in BINARY), *COMPARISONS, *UNARY, "getitem", "setitem"]
    table = public() | {f"operator.{name}": getattr(operator, f"__{name}__") for name in python}
    table |= {f"get.{name}": operator.attrgetter(name) for name in ATTRIBUTES}
    table |= {f"set.{name}": _setter(name) for name in SETTABLE}
    return table | {"functional.one_hot": _one_hot, "get.grad_fn": _name_of_grad_fn}


def find(name: str) -> Callable[..., object]:
    """The function that carries out an operator. Raises `PolicyError` if the operator is not allowed."""
    if found := _table().get(name) or _kernel(name):
        return found
    raise PolicyError(f"{visible(name[:80])} {NOT_ALLOWED}")


def is_allowed(name: str) -> bool:
    return bool(_table().get(name) or _kernel(name))


def _kernel(name: str) -> OpOverload | None:
    """The kernel with a name such as "aten.add.Tensor", if a graph may use it."""
    match name.split("."):
        case ["aten", packet, overload] if packet.removesuffix("_") in _TRACED:
            found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
            if isinstance(found, OpOverload) and torch._C._dispatch_has_kernel(found.name()):  # noqa: SLF001
                return None if any(argument.is_out for argument in found._schema.arguments) else found  # noqa: SLF001
    return None


def changes_gradients(name: str) -> bool:
    """Whether an operator may make another object the gradient of a tensor."""
    return name in ("Tensor.backward", "set.grad")


def writes_first(name: str) -> bool:
    """Whether an operator changes its first operand and returns it."""
    namespace, _, short_name = name.partition(".")
    if namespace == "Tensor":
        return short_name.endswith("_")
    return namespace == "operator" and short_name.startswith("i") and short_name[1:] in BINARY


def returned(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The operand that an operator changes and returns, or None: its first if it works in place, or else its `out`."""
    return args[0] if writes_first(name) else kwargs.get("out")


def written(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The operand that an operator writes its result to, or None."""
    return args[0] if name == "operator.setitem" else returned(name, args, kwargs)


def updated(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The operands that a layer's function changes besides giving its result."""
    if name not in _UPDATES:
        return []
    given = inspect.signature(find(name)).bind(*args, **kwargs)
    given.apply_defaults()
    switch, *state = _UPDATES[name]
    return [given.arguments[key] for key in state] if given.arguments[switch] else []


def depends_on_values(kernel: OpOverload, args: Sequence[Any], is_unknown: Callable[[torch.Tensor], bool]) -> bool:
    """Whether a kernel gives a Python value, or a shape that its operands' shapes do not determine.

    Indexing with a mask counts only if `is_unknown` says that the mask's values cannot be used.
    """
    if kernel is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) and is_unknown(x) for x in args[1])
    return torch.Tag.dynamic_output_shape in kernel.tags or torch.Tag.data_dependent_output in kernel.tags
