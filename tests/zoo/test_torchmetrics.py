"""Metrics that accumulate across the save. Their states are tensors, or lists that grow with each batch."""

from functools import partial

from support import need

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
