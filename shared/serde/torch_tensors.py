"""torch tensors of every layout, taken apart into dense parts and put together again. They arrive on the CPU."""

import warnings

import torch

from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import wire_pb2
from fedmq.shared.serde.packing import Packer, Unpacker
from fedmq.shared.serde.tensors import memory_order

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_QUANTIZED = {name for name in _DTYPES if name.startswith("torch.q")}
_BY_ROW = {"sparse_csr": torch.sparse_csr, "sparse_bsr": torch.sparse_bsr}
_BY_COLUMN = {"sparse_csc": torch.sparse_csc, "sparse_bsc": torch.sparse_bsc}


def store(tensor: torch.Tensor, out: wire_pb2.Tensor, packer: Packer) -> None:
    out.kind = out.PARAMETER if isinstance(tensor, torch.nn.Parameter) else out.TORCH
    out.requires_grad = tensor.requires_grad
    out.layout, parts = _take_apart(tensor.detach().cpu())
    if not tensor.is_nested:
        out.shape.extend(tensor.shape)
    for part in parts:
        order = memory_order(part.stride(), part.shape)
        dense = out.parts.add(dtype=str(part.dtype), shape=part.shape, order=order)
        flat = (part.permute(order) if order else part).resolve_conj().resolve_neg().contiguous()
        # A view as bytes needs a last stride of 1, which an axis of length 1 need not have.
        packer.put([flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()], dense)


def load(described: wire_pb2.Tensor, unpacker: Unpacker) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Whoever made the tensor has already heard that its layout is in beta.
        parts = [_dense(part, unpacker) for part in described.parts]
        tensor = _put_together(described.layout, list(described.shape), parts)
    if described.kind == described.PARAMETER:
        return torch.nn.Parameter(tensor, described.requires_grad)
    return tensor.requires_grad_() if described.requires_grad else tensor


def _dense(dense: wire_pb2.Dense, unpacker: Unpacker) -> torch.Tensor:
    if dense.dtype not in _DTYPES or dense.dtype in _QUANTIZED:
        raise ProtocolError(f"A tensor has the unknown dtype {dense.dtype[:40]!r}.")
    dtype = _DTYPES[dense.dtype]
    data, stored_shape, axes = unpacker.unpack(dense, dtype.itemsize, boolean=dtype == torch.bool)
    flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
    return flat.reshape(stored_shape).permute(axes)


def _take_apart(tensor: torch.Tensor) -> tuple[str, list[torch.Tensor]]:
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.is_nested:
        return f"nested_{layout}", list(tensor.unbind())
    if tensor.is_quantized:
        return _take_apart_quantized(tensor)
    if layout == "sparse_coo":
        # The public indices() and values() refuse a tensor that is not coalesced.
        return layout, [tensor._indices(), tensor._values(), torch.tensor(tensor.is_coalesced())]  # noqa: SLF001
    if layout in _BY_ROW:
        return layout, [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in _BY_COLUMN:
        return layout, [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return layout, [tensor.to_dense()]


def _take_apart_quantized(tensor: torch.Tensor) -> tuple[str, list[torch.Tensor]]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise ProtocolError(f"A tensor of dtype {tensor.dtype} cannot be sent. Dequantize it first.")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        return "per_tensor", [tensor.int_repr(), scale, torch.tensor(tensor.q_zero_point())]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "per_channel", [tensor.int_repr(), scales, zeros, torch.tensor(tensor.q_per_channel_axis())]


def _put_together(layout: str, shape: list[int], parts: list[torch.Tensor]) -> torch.Tensor:
    match layout, parts:
        case "strided", [dense]:
            return dense
        case "_mkldnn", [dense]:
            return dense.to_mkldnn()
        case "sparse_coo", [indices, values, coalesced]:
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=bool(coalesced), check_invariants=True)
        case _, [compressed, plain, values] if layout in _BY_ROW | _BY_COLUMN:
            kind = (_BY_ROW | _BY_COLUMN)[layout]
            return torch.sparse_compressed_tensor(compressed, plain, values, shape, layout=kind, check_invariants=True)
        case "nested_strided" | "nested_jagged", _:
            return torch.nested.nested_tensor(parts, layout=getattr(torch, layout.removeprefix("nested_")))
        case "per_tensor", [codes, scale, zero]:
            return torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero))  # noqa: SLF001
        case "per_channel", [codes, scales, zeros, axis] if scales.shape == zeros.shape == (codes.shape[int(axis)],):
            return torch._make_per_channel_quantized_tensor(codes, scales, zeros, int(axis) % codes.ndim)  # noqa: SLF001
    raise ProtocolError(f"A tensor has the unknown layout {layout[:40]!r}, or the wrong parts for it.")
