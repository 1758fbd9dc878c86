"""The stream that joins writes, against a stream in memory."""

import io
import os

import numpy as np

from emsim.datasets.storage.output_stream import OutputStream


def test_random_operations_match_memory_stream(tmp_path):
    rng, expected = np.random.default_rng(0), io.BytesIO()
    with OutputStream(tmp_path / "file") as stream:
        for operation in rng.choice(["append", "write", "read", "end"], 400, p=[0.6, 0.2, 0.1, 0.1]):
            size = int(10 ** rng.uniform(0, 5.6))
            if operation != "append":
                position = (0, os.SEEK_END) if operation == "end" else (int(rng.integers(expected.tell() + 100)),)
                assert stream.seek(*position) == expected.seek(*position)
            if operation == "read":
                buffer = bytearray(size)
                assert buffer[: stream.readinto(buffer)] == expected.read(size)
            else:
                content = rng.bytes(size)
                assert stream.write(content) == expected.write(content)
            assert stream.tell() == expected.tell()
    assert stream.error is None
    assert (tmp_path / "file").read_bytes() == expected.getvalue()
