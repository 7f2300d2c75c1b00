"""Metrics that accumulate across the save. Their states are tensors, or lists that grow with each batch."""

from functools import partial

import pytest
from support import assert_same, need

import warmstart as ws
from zoo import training
from zoo.harness import Job, Member, check_resume, each_member, each_source

torch = need("torch")

CLASSES = {"task": "multiclass", "num_classes": training.FEATURES}


def classification(outputs, batch):
    return outputs.softmax(dim=1), batch.argmax(dim=1)


def regression(outputs, batch):
    return outputs.flatten(), batch.flatten()


def values(outputs, batch):
    return (outputs.flatten(),)


def metric_job(metric, arguments):
    """`arguments` turns a batch and the model's outputs into what the metric's `update` takes."""
    # A metric leaves its states out of its `state_dict` by default.
    metric.persistent(True)
    model = training.small_model()
    optimizer = training.adamw_for(model)

    def step(number):
        batch = training.draw_batch()
        outputs = model(batch)
        metric.update(*arguments(outputs.detach(), batch))
        return training.descend(optimizer, (outputs - batch).square().mean())

    def results():
        computed = metric.compute()
        return computed if isinstance(computed, dict) else {"computed": computed}

    return Job({"model": model, "optim": optimizer, "metric": metric}, step, results)


def build(name, arguments, options):
    return metric_job(getattr(need("torchmetrics"), name)(**options), arguments)


def build_collection():
    torchmetrics = need("torchmetrics")
    # Precision and recall fall into one compute group, which makes them share their state tensors.
    metrics = [torchmetrics.Precision(**CLASSES), torchmetrics.Recall(**CLASSES), torchmetrics.AUROC(**CLASSES)]
    return metric_job(torchmetrics.MetricCollection(metrics), classification)


def member(name, arguments, quick=False, **options):
    return Member(f"torchmetrics/{name}", partial(build, name, arguments, options), quick)


TENSOR_STATES = [
    member("Accuracy", classification, **CLASSES),
    member("ConfusionMatrix", classification, **CLASSES),
    member("MeanMetric", values),
    member("MeanSquaredError", regression),
    member("PearsonCorrCoef", regression),
    # Its states start as scalars, and take their shape from the first batch.
    member("ExplainedVariance", lambda outputs, batch: (outputs, batch), multioutput="raw_values"),
]
LIST_STATES = [
    member("AUROC", classification, **CLASSES),
    member("CatMetric", values),
    member("SpearmanCorrCoef", regression),
]
MEMBERS = [*TENSOR_STATES, *LIST_STATES, Member("torchmetrics/MetricCollection", build_collection, quick=True)]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)


def as_made(library):
    """Metrics as people make them, with nothing persistent."""
    precision, recall = library.Precision(**CLASSES), library.Recall(**CLASSES)
    return {
        "max": (library.MaxMetric(), values),
        "list": (library.CatMetric(), values),
        "shaped by its data": (library.ExplainedVariance(multioutput="raw_values"), lambda *both: both),
        "collection": (library.MetricCollection([precision, recall, library.AUROC(**CLASSES)]), classification),
        "min and max": (library.MinMaxMetric(library.MeanSquaredError()), regression),
        "running": (library.wrappers.Running(library.SumMetric(), window=3), values),
    }


def measure(metric, arguments, seeds):
    results = []
    for seed in seeds:
        outputs, batch = torch.randn(2, 64, training.FEATURES, generator=torch.Generator().manual_seed(seed))
        metric.update(*arguments(outputs, batch))
        results.append(metric.compute())
    return results


@pytest.mark.filterwarnings("error:warmstart")
@pytest.mark.parametrize("seen_before", [0, 7])
@pytest.mark.parametrize("kind", ["max", "list", "shaped by its data", "collection", "min and max", "running"])
def test_a_metric_that_is_not_persistent_goes_on_counting(kind, seen_before, path):
    (saved, arguments), (live, _) = (as_made(need("torchmetrics"))[kind] for _ in range(2))
    measure(saved, arguments, range(4))
    measure(live, arguments, range(20, 20 + seen_before))
    ws.save({"metric": saved}, path)
    ws.restore({"metric": live}, path)
    assert_same(live.compute(), saved.compute())
    assert_same(measure(live, arguments, range(4, 6)), measure(saved, arguments, range(4, 6)))


def test_counts_for_other_classes_are_a_mismatch(path):
    ws.save(need("torchmetrics").ConfusionMatrix(**CLASSES), path)
    assert ws.match(need("torchmetrics").ConfusionMatrix("multiclass", num_classes=3), path).mismatched == ["confmat"]


def test_a_file_without_counts_still_restores(path):
    ws.save({"metric": need("torchmetrics").MaxMetric().state_dict()}, path)
    with pytest.warns(UserWarning, match="no counts for metric"):
        ws.restore({"metric": need("torchmetrics").MaxMetric()}, path)


def test_a_model_with_a_metric_keeps_the_names_of_its_state_dict(path):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(2, 2), "best": need("torchmetrics").MaxMetric()})
    ws.save(model, path)
    assert list(ws.load(path)) == list(model.state_dict())
