"""The files that we put in a trainer's checkpoint. Only weights may be found by a server's search for safetensors."""

import re

WEIGHTS = "model.safetensors"
TRAINING_STATE = "training_state.safetensors"  # the random state, and in the oldest folders the optimizer too
OPTIMIZER = "optimizer.warmstart"  # with the scheduler and the like
OF_A_RANK = "rank_{}.warmstart"  # its random state and data position, where the ranks do not save together
PIECES = "pieces"  # a folder in place of that file and the weights, if those are sharded
TRAINER_STATE = "trainer_state.json"
CHECKSUMS = "checksums.json"
NOT_FINITE = "not_finite.json"  # the bytes of the tensors that hold NaN or infinity, if there are any
MARK = "checksummed-by-warmstart"  # an empty file, in a folder whose other files are all a strategy's own
DRAFT = ".unfinished-checkpoint"
COMMITTING = ".committing"
DISCARDED = ".warmstart-discarded-"  # before the name of a checkpoint that is being removed
OF_ACCELERATE = "random_states_0.pkl"
LATEST = "latest"  # a text file that names a checkpoint, as DeepSpeed writes
LIGHTNING_DRAFT = ".warmstart-unfinished"  # ends the name of a draft
OF_A_TRAINER = (TRAINER_STATE, OF_ACCELERATE, OPTIMIZER, TRAINING_STATE, MARK, COMMITTING)  # any of these shows one
SAVED_AT_STEP = "saved_at_step"  # in the metadata of weights that we saved beside a series' entries
NO_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_state|rank_\d)")
