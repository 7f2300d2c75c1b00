"""Loaders of every kind, over ten samples that are augmented from all the generators that a dataset may use."""

import functools
import itertools
import random
import tempfile

import numpy as np
import torch
from support import need
from torch.utils import data
from torch.utils.data import DataLoader

from warmstart.core.job import rank_in_job, ranks_in_job

SAMPLES = 10


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


def plain(batch):
    """Give a batch as a list of [index, noise]."""
    return np.asarray(batch).reshape(-1, 2).tolist()


def indices(batches):
    return [int(index) for batch in batches for index, _ in batch]


class Augmented(data.Dataset):
    def __init__(self, length=SAMPLES):
        self.length, self.rng, self.epoch, self.loaded = length, np.random.default_rng(0), 0, []

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        self.loaded.append(index)
        return np.array([index, noise() + self.rng.random() + 10 * self.epoch])


class ShuffledInPlace(data.Sampler):
    def __init__(self):
        self.order = list(range(SAMPLES))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class SizedShuffle(data.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(SAMPLES).tolist())

    def __len__(self):
        return SAMPLES


class CountingItsEpochs(data.Sampler):
    epoch = 0

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(SAMPLES).tolist()
        self.epoch += 1


class Buckets:
    """A batch sampler with batches of several sizes, which draws from a generator of its own as it goes."""

    def __init__(self):
        self.rng = random.Random(3)

    def __iter__(self):
        left = list(range(SAMPLES))
        while left:
            yield [left.pop(self.rng.randrange(len(left))) for _ in range(min(self.rng.randint(2, 4), len(left)))]


class Cycle:
    def __init__(self, items):
        self.items, self.at = items, 0

    def take(self):
        self.at += 1
        return self.items[self.at % len(self.items)]


class Balanced(data.Sampler):
    """Its helpers go on from one epoch into the next."""

    def __init__(self, take):
        self.classes = [take([0, 1, 2]), take([3, 4, 5, 6, 7, 8, 9])]

    def __iter__(self):
        return (each.take() if type(each) is Cycle else next(each) for _ in range(5) for each in self.classes)


class Masking:
    """It makes its generator at its first call, as the collator of transformers does."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or generator()
        return np.add(samples, [0, torch.rand((), generator=self.generator).item() + noise()])


OF_THE_MODULE = np.random.default_rng(0)


def with_the_modules_noise(samples):
    return np.add(samples, [0, OF_THE_MODULE.random()])


class Prefetching:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(list(self.loader))


class Mixing:
    """It goes through a short loader as often as a long one needs, and leaves the last pass unfinished."""

    def __init__(self, long, short):
        self.long, self.short = long, short

    def __iter__(self):
        extras = itertools.chain.from_iterable(itertools.repeat(self.short))
        return (batch + torch.tensor([0, next(extras)[0, 1]]) for batch in self.long)


class KeepingItsPlace(data.Sampler):
    def __init__(self):
        self.at = self.epoch = 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(SAMPLES).tolist()
        while self.at < SAMPLES:
            self.at += 1
            yield order[self.at - 1]
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class SavingOnlyItsGenerator(data.Sampler):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)

    def __iter__(self):
        return iter(torch.randperm(SAMPLES, generator=self.generator).tolist())

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


def own_part(items):
    info = data.get_worker_info()
    return items if info is None else items[info.id :: info.num_workers]


class Stream(data.IterableDataset):
    """It keeps no position, and shuffles its files in place."""

    def __init__(self):
        self.files, self.rng = list(range(SAMPLES)), random.Random(1)

    def __iter__(self):
        self.rng.shuffle(self.files)
        for index in own_part(self.files):
            yield np.array([index, noise()])


class Pipeline(data.IterableDataset):
    """A stage of it counts the epochs, as in webdataset, and it opens its file at its first use."""

    def __init__(self):
        self.stages, self.is_open = [CountingItsEpochs()], False

    def __iter__(self):
        if not self.is_open:
            self.is_open, self.read = True, lambda index: np.array([index, noise()])
        return map(self.read, own_part(list(self.stages[0])))


class StreamWithState(data.IterableDataset):
    def __init__(self):
        self.at, self.epoch, self.loaded = 0, 0, []

    def __iter__(self):
        items = own_part(list(np.roll(range(SAMPLES), self.epoch)))
        while self.at < len(items):
            self.at += 1
            self.loaded.append(items[self.at - 1])
            yield np.array([items[self.at - 1], noise()])
        self.at, self.epoch = 0, self.epoch + 1

    state_dict, load_state_dict = KeepingItsPlace.state_dict, KeepingItsPlace.load_state_dict


class StreamThatBeginsAnew(StreamWithState):
    """It goes on from its position only if it has just been given that."""

    is_loaded = False

    def __iter__(self):
        items = own_part(list(range(SAMPLES)))
        self.at, self.is_loaded = self.at if self.is_loaded else 0, False
        for index in items[self.at :]:
            self.at += 1
            yield np.array([index, noise()])

    def load_state_dict(self, state):
        vars(self).update(state, is_loaded=True)


class ItsOwnIterator(data.IterableDataset):
    """Each `iter` begins it again, as with litdata's."""

    def __iter__(self):
        self.left = iter(own_part(list(range(SAMPLES))))
        return self

    def __next__(self):
        return np.array([next(self.left), noise()])


class ToADevice(DataLoader):
    def __iter__(self):
        return (batch.to("cpu") for batch in super().__iter__())


class SkippingAhead(DataLoader):
    """It keeps its position, and has its sampler pass over what is done."""

    def __init__(self, **options):
        self.at = self.epoch = 0
        super().__init__(Augmented(), batch_sampler=self.Rest(self), **options)

    class Rest:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            order = np.random.default_rng(self.loader.epoch).permutation(SAMPLES)
            return iter(order.reshape(-1, 2).tolist()[self.loader.at :])

    def __iter__(self):
        for batch in super().__iter__():
            self.at += 1
            yield batch
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class PassingItsStateOn:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


class CountingItsBatches:
    """Its state is the number of batches to pass over."""

    def __init__(self, loader):
        self.loader, self.at, self.epoch = loader, 0, 0

    def __iter__(self):
        for batch in itertools.islice(self.loader, self.at, None):
            self.at += 1
            yield batch
        self.at, self.epoch = 0, self.epoch + 1

    state_dict, load_state_dict = KeepingItsPlace.state_dict, KeepingItsPlace.load_state_dict


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepingItsWorkers(DataLoader):
    """One endless iterator serves all its epochs, as in YOLO."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self)))


class FixedEpochs:
    """Each of its epochs takes three batches, from where the last has ended."""

    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __iter__(self):
        for _ in range(3):
            if (batch := next(self.batches, None)) is None:
                self.batches = iter(self.loader)
                batch = next(self.batches)
            yield batch


class Transform:
    """It has a generator of its own, as those of albumentations do."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, sample):
        return np.array([sample[0], noise() + self.rng.random()])


def stateful(dataset=None, **options):
    return need("torchdata.stateful_dataloader").StatefulDataLoader(
        Augmented() if dataset is None else dataset, 3, **options
    )


def distributed(kind=data.DistributedSampler, batch_size=2, loader=DataLoader, **options):
    sampler = kind(range(SAMPLES), ranks_in_job(), rank_in_job() or 0)
    return loader(Augmented(), batch_size, sampler=sampler, **options)


def sampled(sampler, **options):
    return DataLoader(Augmented(), 3, sampler=sampler, **options)


def generator():
    return torch.Generator().manual_seed(7)


def torchdatas_distributed(**options):
    return distributed(need("torchdata.stateful_dataloader.sampler").StatefulDistributedSampler, **options)


def of_nodes():
    nodes = need("torchdata.nodes")
    indices = nodes.SamplerWrapper(data.DistributedSampler(range(SAMPLES), 1, 0))
    return nodes.Loader(nodes.Batcher(nodes.Mapper(indices, lambda index: [index, noise()]), 3, drop_last=False))


def of_grain():
    samples = (
        need("grain")
        .MapDataset.range(SAMPLES)
        .shuffle(3)
        .random_map(lambda i, rng: np.array([i, rng.random()]), seed=1)
    )
    return samples.to_iter_dataset(need("grain").ReadOptions(num_threads=0)).batch(3)


def of_datasets(shuffles, batched=False, **options):
    stream = need("datasets").IterableDataset.from_generator(samples_of, gen_kwargs={"shards": list(range(5))})
    stream = stream.shuffle(seed=1, buffer_size=4) if shuffles else stream
    return DataLoader(stream.map(with_noise, batched=batched, batch_size=4), 3, collate_fn=as_rows, **options)


@functools.cache
def chunks_for_litdata(samples):
    need("litdata")
    folder = tempfile.TemporaryDirectory()
    chunks = need("litdata.streaming").Cache(folder.name, chunk_size=2)
    for index in range(samples):
        chunks[index] = np.array([index, index / SAMPLES])
    chunks.done(), chunks.merge()
    return folder


def of_litdata(parts=1, **options):
    litdata, folder = need("litdata"), chunks_for_litdata(SAMPLES).name
    samples = [litdata.StreamingDataset(folder, shuffle=True, transform=Transform()) for _ in range(parts)]
    joined = samples[0] if parts == 1 else litdata.CombinedStreamingDataset(samples)
    return litdata.StreamingDataLoader(joined, batch_size=2, **options)


def of_parallel_litdata(transform, sizes=(SAMPLES, SAMPLES), length=None, **options):
    litdata, folders = need("litdata"), [chunks_for_litdata(size).name for size in sizes]
    samples = [litdata.StreamingDataset(folder, shuffle=True, transform=Transform()) for folder in folders]
    joined = litdata.ParallelStreamingDataset(samples, length=length, transform=transform)
    return litdata.StreamingDataLoader(joined, batch_size=2, **options)


def paired(samples):
    return samples[0] + [0, samples[1].sum()]


def paired_at_random(samples, generators):
    return np.add(paired(samples), [0, generators["numpy"].random()])


def samples_of(shards):
    return ({"n": 2 * shard + at} for shard in shards for at in random.sample(range(2), 2))


def with_noise(sample):
    return {"noise": [noise() for _ in sample["n"]] if type(sample["n"]) is list else noise()}


def as_rows(samples):
    return [[sample["n"], sample["noise"]] for sample in samples]


def prepared(loader, **config):
    accelerate = need("accelerate")
    return accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**config)).prepare(
        loader
    )


MAP_STYLE = {
    "sequential": lambda **options: DataLoader(Augmented(), 3, **options),
    "shuffled": lambda **options: DataLoader(Augmented(), 3, shuffle=True, **options),
    "with a generator": lambda **options: DataLoader(Augmented(), 3, shuffle=True, generator=generator(), **options),
    "drop_last": lambda **options: DataLoader(Augmented(), 3, shuffle=True, drop_last=True, **options),
    "unbatched": lambda **options: DataLoader(Augmented(4), None, shuffle=True, **options),
    "with replacement": lambda **options: sampled(data.RandomSampler(range(SAMPLES), True, 11, generator()), **options),
    "subset": lambda **options: sampled(data.SubsetRandomSampler(range(SAMPLES)), **options),
    "weighted": lambda **options: sampled(data.WeightedRandomSampler(range(1, 11), SAMPLES, False), **options),
    "distributed": distributed,
    "torchdata's distributed": torchdatas_distributed,
    "shuffled in place": lambda **options: sampled(ShuffledInPlace(), **options),
    "counting its epochs": lambda **options: sampled(CountingItsEpochs(), **options),
    "keeping its place": lambda **options: sampled(KeepingItsPlace(), **options),
    "saving only its generator": lambda **options: sampled(SavingOnlyItsGenerator(), **options),
    "buckets": lambda **options: DataLoader(Augmented(), batch_sampler=Buckets(), **options),
    "balanced": lambda **options: sampled(Balanced(Cycle), **options),
    "balanced by cycles": lambda **options: sampled(Balanced(itertools.cycle), **options),
    "masking": lambda **options: sampled(None, shuffle=True, collate_fn=Masking(), **options),
    "module's generator": lambda **options: sampled(None, shuffle=True, collate_fn=with_the_modules_noise, **options),
    "stateful": lambda **options: stateful(shuffle=True, **options),
}
HOLDING_A_LOADER = {
    "subclass": lambda **options: ToADevice(Augmented(), 3, shuffle=True, generator=generator(), **options),
    "subclass with state": SkippingAhead,
    "wrapper": lambda **options: Prefetching(distributed(**options)),
    "wrapper of a stream": lambda **options: Prefetching(DataLoader(Pipeline(), 2, **options)),
    "wrapper of two": lambda **options: Mixing(
        sampled(None, shuffle=True, **options), DataLoader(Augmented(3), shuffle=True, **options)
    ),
    "wrapper with state": lambda **options: PassingItsStateOn(SkippingAhead(**options)),
    "wrapper of torchdata's": lambda **options: PassingItsStateOn(stateful(shuffle=True, **options)),
    "wrapper that counts": lambda **options: CountingItsBatches(
        sampled(None, shuffle=True, generator=generator(), **options)
    ),
    "endless iterator": lambda **options: KeepingItsWorkers(Augmented(), 3, True, generator=generator(), **options),
    "endless iterator, distributed": lambda **options: distributed(loader=KeepingItsWorkers, **options),
    "endless iterator, own sampler": lambda **options: KeepingItsWorkers(
        Augmented(), 3, sampler=SizedShuffle(), **options
    ),
    "wrapper with fixed epochs": lambda **options: FixedEpochs(distributed(**options)),
    "litdata": of_litdata,
    "litdata, combined": lambda **options: of_litdata(parts=2, **options),
    "litdata, parallel": lambda **options: of_parallel_litdata(paired, **options),
    "litdata, parallel with draws": lambda **options: of_parallel_litdata(paired_at_random, **options),
    "litdata, parallel in cycles": lambda **options: of_parallel_litdata(paired, (12, 24), length=36, **options),
}
WITH_WORKERS = {
    **MAP_STYLE,
    "stream": lambda **options: DataLoader(Stream(), 2, **options),
    "stream with state": lambda **options: DataLoader(StreamWithState(), 2, **options),
    "stream with a short batch": lambda **options: DataLoader(StreamWithState(), 3, **options),
    "stream that drops its last": lambda **options: DataLoader(StreamWithState(), 3, drop_last=True, **options),
    "stream that begins anew": lambda **options: DataLoader(StreamThatBeginsAnew(), 3, **options),
    "its own iterator": lambda **options: DataLoader(ItsOwnIterator(), 3, **options),
    "pipeline": lambda **options: DataLoader(Pipeline(), 2, **options),
    "masked stream": lambda **options: DataLoader(StreamWithState(), 2, collate_fn=Masking(), **options),
    **HOLDING_A_LOADER,
    "prepared": lambda **options: prepared(DataLoader(Augmented(), 3, shuffle=True, **options)),
    "prepared with state": lambda **options: prepared(
        sampled(None, shuffle=True, **options), use_stateful_dataloader=True
    ),
    "dispatched": lambda **options: prepared(DataLoader(StreamWithState(), 3, **options)),
    "datasets": lambda **options: of_datasets(False, **options),
    "datasets, mapped in batches": lambda **options: of_datasets(False, batched=True, **options),
    "datasets, shuffled": lambda **options: of_datasets(True, **options),
}
KINDS = {
    **WITH_WORKERS,
    "list": lambda: [[index, 0.5] for index in range(4)],
    "iterable": Stream,
    "nodes": of_nodes,
    "grain": of_grain,
}
