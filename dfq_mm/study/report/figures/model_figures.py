"""Figures that need the trained model and the data: contours, correlations and t-SNE."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.overlays import draw_contours
from dfq_mm.data.scans import read_case
from dfq_mm.metrics.charts import colour, new_chart
from dfq_mm.metrics.findings import MULTI_LABEL
from dfq_mm.metrics.results import CaseScore
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import case_means
from dfq_mm.study.report.figures import drawing
from dfq_mm.study.report.figures.drawing import Panel
from dfq_mm.study.report.probes import Probe, UnavailableError, true_classes

_CASES_A_SITE = {"segmentation": 8, "classification": 64, MULTI_LABEL: 64}
_PIXELS_A_CLASS_AND_CASE = 8


@dataclass(frozen=True)
class Sample:
    """Embeddings [N, D] with the site and class of each, and the unseen site's correlations."""

    embeddings: np.ndarray
    sites: np.ndarray
    classes: np.ndarray
    correlations: dict[int, np.ndarray]


def contour_panels(run: Run, probe: Probe, table: CaseTable) -> list[Panel]:
    """The best, median and worst case by Dice. A missed structure makes a case the worst."""
    dice = case_means(run, "dice")
    if not dice:
        raise UnavailableError("no case has a structure in its truth or its prediction.")
    ranked = sorted(dice, key=lambda name: (dice[name], name))
    cases = {case.name: case for case in table.of_site(run.site)}
    scored = (row for row in run.rows if not np.isnan(row.scores["dice"]))
    worst = min(
        scored, key=lambda row: (not _is_missed(row), dice[row.case], row.case, row.scores["dice"])
    )
    shown = {"best": ranked[-1], "median": ranked[(len(ranked) - 1) // 2], "worst": worst.case}
    panels = []
    for rank, name in shown.items():
        case = cases[name]
        scan = read_case(case)
        prediction, truth = probe.predict(case, scan), true_classes(case, scan, probe.labels)
        label = "synthetic data" if run.summary.get("synthetic") else ""
        structures, detail = probe.labels.structures, f"{rank}, Dice {100 * dice[name]:.1f}"
        focus = worst.structure if rank == "worst" and worst.structure in structures else None
        picture = draw_contours(scan, structures, prediction, truth, label, focus=focus)
        if focus and _is_missed(worst):
            detail += f"; {focus} missed"
        elif focus and len(structures) > 1:
            detail += f"; {focus} {100 * worst.scores['dice']:.1f}"
        panels.append(drawing.picture_panel(picture, drawing.run_caption(run, detail)))
    return panels


def _is_missed(row: CaseScore) -> bool:
    return row.presence[0] == 1 and row.scores["dice"] == 0


def sample_features(run: Run, probe: Probe, table: CaseTable) -> Sample:
    """Pass a few cases of each site through the model. Every method gets the same cases."""
    rng = np.random.default_rng(0)
    scored = {row.case for row in run.rows}
    sources = run.summary.get("source_sites") or run.summary["source"]["sites"]
    pools = {site: table.of_site(site) for site in sources}
    pools[run.site] = tuple(case for case in table.of_site(run.site) if case.name in scored)

    embeddings, sites, classes = [], [], []
    sums: dict[int, np.ndarray] = {}
    for site, pool in pools.items():
        chosen = _some(pool, _CASES_A_SITE[run.summary["task"]])
        for case in chosen:
            stages, embedding, truth = probe.features(case)
            points, labels = embedding.reshape(len(embedding), -1).T, np.ravel(truth)
            for label in np.unique(labels[labels != IGNORE]):
                taken = rng.permutation(np.flatnonzero(labels == label))[:_PIXELS_A_CLASS_AND_CASE]
                embeddings += list(points[taken])
                sites += [site] * len(taken)
                classes += [label] * len(taken)
            for number, stage in enumerate(stages if site == run.site else (), start=1):
                if stage[0].size > 1:
                    sums[number] = sums.get(number, 0) + _absolute_correlation(stage) / len(chosen)
    return Sample(np.array(embeddings), np.array(sites), np.array(classes), sums)


def correlation_chart(run: Run, sample: Sample) -> list[Panel]:
    """DFQ's Figure 3: how strongly each stage's channels move together on the unseen site."""
    if not sample.correlations:
        return []
    columns = min(len(sample.correlations), 2 if len(sample.correlations) < 5 else 3)
    rows = -(-len(sample.correlations) // columns)
    figure = Figure(figsize=(3.8, 0.2 + 3.2 * rows / max(columns, 1.2)), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, (stage, matrix) in zip(grid, sample.correlations.items(), strict=False):
        image = axes.imshow(matrix, vmin=0, vmax=1, cmap="viridis")
        title = f"Stage {stage}, {len(matrix)} ch."
        if len(matrix) > 1:
            title += f"\nmean {matrix[np.triu_indices(len(matrix), 1)].mean():.3f}"
        axes.set_title(title, fontsize=8)
    figure.colorbar(image, ax=grid, shrink=0.7, label="Absolute correlation")
    return [drawing.run_panel(figure, run, "correlation")]


def tsne_charts(run: Run, sample: Sample, scheme: LabelScheme) -> list[Panel]:
    """Both papers' Figure 4: the classifier's input, coloured by site and again by class."""
    from sklearn.manifold import TSNE

    embeddings = sample.embeddings
    if len(embeddings) < 5 or not np.isfinite(embeddings).all() or not embeddings.std(0).any():
        raise UnavailableError("its embeddings are too few, all alike or not finite.")
    start = "pca" if embeddings.shape[1] > 1 else "random"
    perplexity = min(30, (len(embeddings) - 1) / 3)
    points = TSNE(perplexity=perplexity, init=start, random_state=0).fit_transform(embeddings)

    sites = {
        f"{site} (unseen)" if site == run.site else str(site): sample.sites == site
        for site in dict.fromkeys(sample.sites)
    }
    classes = {scheme.classes[k]: sample.classes == k for k in np.unique(sample.classes)}
    panels = []
    for kind, groups in [("site", sites)] + [("class", classes)] * (not scheme.multi_label):
        figure, axes = new_chart(height=3.8)
        handles = []
        for place, chosen in enumerate(groups.values()):
            unseen = kind == "site" and place == len(groups) - 1
            ink = "#111111" if unseen else colour(place)
            shape = drawing.marker(place)
            x, y = points[chosen].T
            handles.append(axes.scatter(x, y, s=12, c=ink, marker=shape, alpha=0.75, lw=0))
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#cccccc")
        labels = [drawing.wrapped(name) for name in groups]
        figure.legend(handles, labels, loc="outside lower center", ncols=2, markerscale=1.8)
        panels.append(drawing.run_panel(figure, run, f"tsne_{kind}", f"by {kind}"))
    return panels


def _some(cases: Sequence[Case], count: int) -> list[Case]:
    ordered = sorted(cases, key=lambda case: case.name)
    return [ordered[i] for i in np.random.default_rng(0).permutation(len(ordered))[:count]]


def _absolute_correlation(stage: np.ndarray) -> np.ndarray:
    import torch

    from dfq_mm.core import correlation

    return correlation(torch.tensor(stage)[None])[0].abs().numpy()
