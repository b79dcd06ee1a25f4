"""A GPU through CuPy, and tables that live in its memory."""
