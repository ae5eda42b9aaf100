"""Other projects' pruning, put in the place of ours within the prune recipe, so that all get the same recovery."""

import subprocess
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch_pruning as tp
from torch_pruning.dependency import Group

from composer_ext.models import hub
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.families import Layout
from composer_ext.pruning.calibration import for_measuring
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.methods import activation
from composer_ext.pruning.selection import Selection, Units, select_by_heads

IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance(),
    "LAMP": tp.importance.LAMPImportance(),
    "Taylor": tp.importance.GroupTaylorImportance(),
    "Taylor, multivariable": tp.importance.GroupTaylorImportance(multivariable=True),
    "Hessian": tp.importance.GroupHessianImportance(),
}


def _importance(measure, readers, writers):
    """Score the channels that the `writers` produce and the `readers` consume."""
    group, channels = Group(), list(range(readers[0].in_features))
    for handler, linears in ((tp.prune_linear_in_channels, readers), (tp.prune_linear_out_channels, writers)):
        for linear in linears:
            link = SimpleNamespace(
                layer=linear, pruning_fn=handler, target=SimpleNamespace(module=linear), handler=handler
            )
            group.add_dep(link, channels)
            group[-1].root_idxs = channels
    return measure(group)


def _scores(parts, measure):
    scores = Units.full(parts.shape, 0.0)
    for index, layer in enumerate(parts.layers):
        attention, mlp = layer.sublayers
        queries = attention.inputs[:1] if attention.entry.layout is Layout.SEPARATE else []
        channels = _importance(measure, [attention.output], queries)
        scores.heads[index] = channels.view(parts.shape.num_attention_heads, -1).sum(1)
        scores.neurons[index] = _importance(measure, [mlp.output], mlp.inputs)
    sublayers = [sublayer for layer in parts.layers for sublayer in layer.sublayers]
    readers, writers = [linear for each in sublayers for linear in each.inputs], [each.output for each in sublayers]
    scores.hidden = _importance(measure, [*readers, parts.head], writers)
    return scores


def torch_pruning(source, shapes, calibration, *_):
    """Cut by whichever of torch-pruning's importances leaves the lowest loss on calibration text.

    Its pruner removes no layers, and no query heads from within a group. So it is given our choice of layers, and its
    scores go through our cut, which reaches the same shape as ours.
    """
    [shape] = shapes
    layers = activation.score_units(source, calibration).layers
    layers = activation.layers_by_loss(source, for_measuring(calibration, source.shape), layers, shape)
    parts = DecoderModules(hub.load_model(source.model.name_or_path).float())
    for ids, *_ in calibration.batches:
        parts.model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=source.dtype == torch.bfloat16):
            loss = parts.model(ids, labels=ids).loss
        loss.backward()
        IMPORTANCES["Hessian"].accumulate_grad(parts.model)
        for weight in parts.model.parameters():
            weight.total = getattr(weight, "total", 0) + weight.grad
    for weight in parts.model.parameters():
        weight.grad = weight.total

    results = []
    for name, measure in IMPORTANCES.items():
        selection = select_by_heads(replace(_scores(parts, measure), layers=layers), parts.shape, shape)
        cut = Cut(source, selection)
        student = cut.build()
        with torch.no_grad():
            loss = sum(float(student(ids, labels=ids).loss) for ids, *_ in calibration.batches[-2:]) / 2
        print(f"torch-pruning, {name}: calibration loss {loss:.2f}", flush=True)
        results.append((loss, cut))
    return min(results, key=lambda result: result[0])[1]


def fmchisel(python, scratch, parts, shapes, calibration, *_):
    """Cut with fmchisel's OSSCAR, run by the interpreter `python`. It removes only neurons and whole key-value groups,
    so it drops as many groups as the target does, and neurons until it has no more parameters than the target."""
    [target], source = shapes, parts.shape
    groups = target.num_key_value_heads
    shape = replace(source, num_key_value_heads=groups, num_attention_heads=groups * source.group_size)
    while parts.architecture.resized(shape).parameters > parts.architecture.resized(target).parameters:
        shape = replace(shape, intermediate_size=shape.intermediate_size - 1)
    torch.save(torch.cat([batch.ids for batch in calibration.batches]), scratch / "calibration.pt")
    dropped = (source.intermediate_size - shape.intermediate_size, source.num_key_value_heads - groups)
    dtype = str(parts.dtype).removeprefix("torch.")
    command = [python, "benchmarks/osscar.py", parts.model.name_or_path, *map(str, dropped), dtype, scratch]
    subprocess.run(command, check=True)
    result = DecoderModules(hub.load_model(str(scratch / "masked")).float())
    return Cut(result, Selection.whole(result.shape))
