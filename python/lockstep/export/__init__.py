"""Exports PyTorch modules as ONNX files that train faithfully. It needs the extra "torch"."""

from lockstep.export.modules import export_module

__all__ = ["export_module"]
