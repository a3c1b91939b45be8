"""Made-up radiographs with several findings a case."""

import numpy as np
from PIL import Image

#: Each is a bright box, as rows and columns of 32, in this share of the cases.
FINDINGS = {
    "Effusion": (np.s_[24:30, 4:28], 0.45),
    "Mass": (np.s_[6:12, 6:12], 0.3),
    "Nodule": (np.s_[14:18, 20:24], 0.2),
}


def make_chests(root, cases=30, unknown=0.15):
    """Three sites, with a column for each finding. Site C has no nodule."""
    random = np.random.default_rng(0)
    lines = [["site", "image", "Sex", "Age", *FINDINGS]]
    for number, site in enumerate("ABC"):
        (root / site).mkdir(parents=True)
        for case in range(cases):
            image, cells = random.normal(60 + 15 * number, 12, (32, 32)), []
            for name, (box, share) in FINDINGS.items():
                has = random.random() < share and (site, name) != ("C", "Nodule")
                image[box] += 90 * has
                hidden = random.random() < unknown
                cells.append(random.choice(["", "-1.0"]) if hidden else f"{has:.1f}")
            Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(root / site / f"{case}.png")
            lines.append([site, f"{site}/{case}.png", str(case % 2), str(30 + case), *cells])
    (root / "cases.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    return root
