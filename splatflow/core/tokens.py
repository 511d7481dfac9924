"""Short hashes that identify a piece of work, and change when it does."""

import hashlib
import io
import pickle


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def token(*parts: object) -> str:
    """Name plain data, numpy arrays, and functions of ours with their bound arguments."""
    pickler = pickle.Pickler(data := io.BytesIO(), protocol=4)
    pickler.fast = True  # Or the bytes would depend on which equal values are one object.
    pickler.dump(parts)
    return hashlib.sha256(data.getbuffer()).hexdigest()[:32]
