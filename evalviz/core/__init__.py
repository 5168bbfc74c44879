"""The project's words as frozen, serialisable types, and its errors."""
