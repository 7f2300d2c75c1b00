"""Every exception to the rule that a member resumes exactly. A member that is not named here gets no allowance."""

from dataclasses import dataclass

OUR_FILE = "ws.save"
TORCH_FILE = "torch.save"
BOTH_FILES = (OUR_FILE, TORCH_FILE)


@dataclass(frozen=True)
class Refusal:
    member: str
    sources: tuple
    words: str  # What the error's message must contain.


# warmstart may raise one of its own errors for these, when it saves or when it restores.
REFUSED = [
    Refusal("bitsandbytes/Linear4bit", BOTH_FILES, words="weight.absmax"),
    # Their state holds pickles of their own classes, and a new optimizer has none to fill.
    *(
        Refusal(f"pytorch-optimizer/{name}", (TORCH_FILE,), words="warmstart.register_type")
        for name in ("APOLLO", "Conda", "Fira", "GaLore", "ScalableShampoo")
    ),
]

# `torch.load` and `load_state_dict` do not reproduce the unbroken run of these, for the reason given.
# Our restored run must equal either the unbroken run or the run that their own loader resumes.
OWN_LOADER_INEXACT = {
    "peft/LoRA-trainable-tokens": "Its copy of the base's original embeddings is a buffer that is not saved.",
    "torch/ASGD-bfloat16": "`load_state_dict` rounds its float32 step size to the parameters' dtype.",
    "transformers/Adafactor-bfloat16": "`load_state_dict` rounds its float32 moments to the parameters' dtype.",
}

# `torch.load` and `load_state_dict` cannot resume these at all: they, or the steps after them, raise with these words.
# That earns no allowance. Our restored run must equal the unbroken run.
OWN_LOADER_RAISES = {"bitsandbytes/Linear4bit": "Unexpected key.*weight.absmax"}

# These cannot be trained on a CPU, for the reason given, so they are not members.
CANNOT_RUN = {
    "bitsandbytes/AdEMAMix32bit": "It allocates one first moment where its update needs two, so its first step raises.",
    "bitsandbytes/PagedAdEMAMix32bit": "It inherits the fault of AdEMAMix32bit.",
    "torchao/CPUOffloadOptimizer": "It needs a CUDA or XPU device to offload from.",
}
