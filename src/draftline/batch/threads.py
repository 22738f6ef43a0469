"""The former home of `in_order`."""

from draftline.run.threads import in_order

__all__ = ["in_order"]
