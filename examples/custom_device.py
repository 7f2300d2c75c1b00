"""A third party's device, taught to warmstart with register_device and register_copy alone.

Its memory is a list of pages that the host cannot address, and its copies finish later, as a DMA engine's do.
"""

import concurrent.futures
import tempfile

import numpy as np

import warmstart as ws
import warmstart.testing

PAGE = 1 << 16
engine = concurrent.futures.ThreadPoolExecutor(1)


class PagedAllocator(ws.Allocator):
    def allocate(self, nbytes):
        return [np.zeros(PAGE, np.uint8) for _ in range(0, nbytes, PAGE)]


def pieces(pages, offset, host):
    """Pair each part of a host array with the part of a page that it belongs to."""
    while len(host):
        page = pages[offset // PAGE][offset % PAGE :][: len(host)]
        yield page, host[: len(page)]
        offset, host = offset + len(page), host[len(page) :]


def upload(src, src_offset, dst, dst_offset, nbytes):
    def run():
        for page, host in pieces(dst.buffer, dst_offset, src.numpy()[src_offset:][:nbytes]):
            page[:] = host

    return engine.submit(run)  # a future, which warmstart waits for


def download(src, src_offset, dst, dst_offset, nbytes):
    for page, host in pieces(src.buffer, src_offset, dst.numpy()[dst_offset:][:nbytes]):
        host[:] = page


ws.register_device("paged", PagedAllocator)
ws.register_copy("cpu", "paged", upload)
ws.register_copy("paged", "cpu", download)

if __name__ == "__main__":
    warmstart.testing.check_device("paged")
    weights = ws.Storage(4000, "paged").view("float32", (10, 100))
    ws.copy(np.full((10, 100), 2, np.float32), weights).result()
    with tempfile.TemporaryDirectory() as folder:
        ws.save({"weights": weights}, f"{folder}/ckpt.safetensors")
        print("sum:", ws.load(f"{folder}/ckpt.safetensors", framework="numpy")["weights"].sum())
