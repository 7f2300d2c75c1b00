"""The files that we put in a trainer's checkpoint. Only weights may be found by a server's search for safetensors."""

WEIGHTS = "model.safetensors"
TRAINING_STATE = "training_state.safetensors"  # has no tensors, except as the first release wrote it
OPTIMIZER = "optimizer.warmstart"  # with the scheduler and the like
OF_A_RANK = "rank_{}.warmstart"  # its random state and data position, where the ranks do not save together
PIECES = "pieces"  # a folder in place of that file and the weights, if those are sharded
TRAINER_STATE = "trainer_state.json"
CHECKSUMS = "checksums.json"
MARK = "checksummed-by-warmstart"  # an empty file, in a folder whose other files are all a strategy's own
DRAFT = ".unfinished-checkpoint"
COMMITTING = ".committing"
DISCARDED = ".warmstart-discarded-"  # before the name of a checkpoint that is being removed
