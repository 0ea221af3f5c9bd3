from fsdispatch.system.line_streams import fits_terminal

__all__ = ["fits_terminal"]
