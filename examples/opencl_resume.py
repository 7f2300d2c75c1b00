"""A simulation whose state is in OpenCL buffers. Kill it, and it resumes with its kernel from the checkpoint.

python examples/opencl_resume.py RUN_FOLDER [--die-at STEP]
"""

import argparse
import hashlib
import os
import signal
import tempfile

import numpy as np
import pyopencl as cl
import pyopencl.array

import warmstart as ws

SOURCE = """
__kernel void diffuse(__global const float *old, __global float *next, int n) {
    int i = get_global_id(0);
    next[i] = 0.5f * old[i] + 0.25f * (old[(i + 1) % n] + old[(i + n - 1) % n]);
}
"""

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--die-at", type=int)
args = parser.parse_args()

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
heat = pyopencl.array.to_device(queue, np.random.default_rng(0).random(1 << 16, np.float32))
scratch = pyopencl.array.empty_like(heat)

with tempfile.TemporaryDirectory() as empty:  # as on a new machine
    cache = ws.KernelCache(empty)
    with ws.Run(args.folder, {"heat": heat, "kernels": cache}, keep=ws.keep.last(2)) as run:
        first = run.resume()
        diffuse = cl.Kernel(cache.build(context, SOURCE), "diffuse")
        for step in range(first, 50):
            if step == args.die_at:
                run.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            for old, new in ((heat, scratch), (scratch, heat)):
                diffuse(queue, heat.shape, None, old.data, new.data, np.int32(heat.size))
            if (step + 1) % 10 == 0:
                run.save(step + 1)
print(f"from step {first}, compiled {cache.misses}, result {hashlib.sha256(heat.get()).hexdigest()[:16]}")
