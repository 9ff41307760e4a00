"""Draw each arm's gain over `none`, from finished runs of `fusion_study.py`. It needs matplotlib.

python benchmarks/fusion_plot.py out docs/images/evidence.png
"""

import argparse
from pathlib import Path

from matplotlib import pyplot
from studies import paired_gain

from qavit_hf.evaluation import Evaluation

TITLES = {
    "photos": "DAQUAR, SigLIP + Flan-T5-small",
    "host": "VQA-RAD, SmolVLM-256M",
    "labels": "Synthetic labels, a tiny BLIP-2",
}
ARMS = ("fixed-prompt", "paper", "residual")


def runs(study: Path, arm: str) -> list[Evaluation]:
    return [Evaluation.load(file.parent) for file in sorted(study.glob(f"test/{arm}-*/scores/scores.json"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", type=Path, help="holds the studies' --out folders: photos, host and labels")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    figure, panels = pyplot.subplots(1, len(TITLES), figsize=(10, 2.4), sharey=True, layout="constrained")
    for panel, (name, title) in zip(panels, TITLES.items(), strict=True):
        blind = runs(args.studies / name, "none")
        for row, arm in enumerate(ARMS):
            if found := runs(args.studies / name, arm):
                gain, low, high = paired_gain(found, blind)
                panel.errorbar(gain, row, xerr=[[gain - low], [high - gain]], fmt="o", capsize=3, color="tab:blue")
        panel.axvline(0, color="grey", linewidth=1)
        panel.set_title(title, fontsize=10)
        panel.set(yticks=range(len(ARMS)), yticklabels=ARMS, ylim=(-0.5, len(ARMS) - 0.5))
    figure.supxlabel("Points of accuracy over no fusion, with paired 95% intervals", fontsize=10)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
