"""`fsdispatch report`: a farm's history as one page, and its graph as DOT or SVG."""
