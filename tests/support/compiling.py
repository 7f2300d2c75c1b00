"""A compiled step that carries its kernels. It prints how many libraries it built, and a gradient."""

JOB = """
    import gc, os, sys, torch, warmstart as ws
    from torch._inductor.cpp_builder import CppBuilder
    builds, build = [], CppBuilder.build
    CppBuilder.build = lambda self: (builds.append(self), build(self))
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
    state = {"model": model, "kernels": ws.CompiledKernels()}
    if os.path.exists(sys.argv[1]):
        ws.restore(state, sys.argv[1])
        ws.save(state, sys.argv[1])
    torch.compile(model)(torch.ones(2, 8)).sum().backward()
    ws.save(state, sys.argv[1])
    print(len(builds), model[0].weight.grad.sum().item())
    gc.freeze()  # which spares the exit a second of taking torch apart
"""
