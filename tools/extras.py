from hopline.extras import require_extra

__all__ = ["require_extra"]
