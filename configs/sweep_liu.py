"""The ablations of Liu et al. 2024: `sweep_liu:TABLE,TASK[,BACKBONE]`.

    webseg sweep --config sweep_liu:5,15-5 --data VOC2012@train_aug --source flickr \\
        --val VOC2012@val --workdir W

TABLE is 1, 2, 3, 5 or 6 of the supplement, whose Table 4 is a word list; or `parts`, which adds the method's
parts to WILSON one by one. Table 2 needs a BLIP with safetensors.
"""

from ml_collections import ConfigDict

from data_prep.errors import require_choice
from webseg_jax.config import SweepAxes, load_config

DATA = {"new.source": "data"}
WEB = {"new.source": "web"}
NO_REPLAY = {"replay.source": "none"}
NO_TAGS = {"new.caption_tags": False}
NO_DISCRIMINATOR = {"new.discriminator": False}
PAPER = WEB | {"new.seeds": False}
TABLES = {
    "1": {
        "memory": {
            "web, 100": DATA,
            "data, 50": DATA | {"replay.source": "data", "replay.memory": 50},
            "data, 100": DATA | {"replay.source": "data"},
        }
    },
    "2": {
        "setting": {"data + web": DATA, "web": WEB | NO_REPLAY, "web + web": WEB},
        "captioner.model": ["HuggingFaceTB/SmolVLM-256M-Instruct", "Salesforce/blip-image-captioning-large"],
        "captioner.reuse_existing": [False],
    },
    "3": {
        "domain": {
            domain: WEB | NO_REPLAY | NO_TAGS | {"discriminator.backbone.name": f"efficientnet-{domain}"}
            for domain in ("pixels", "phase", "amplitude")
        }
    },
    "5": {"new.source": ["data"], "caption_filter.threshold": [0.0, 0.5, 0.6, 0.7]},
    "6": {"new.source": ["data"], "caption_filter.nouns": [1, 2, 3, 0]},
    "parts": {
        "with": {
            "WILSON alone": PAPER | NO_REPLAY | NO_TAGS | NO_DISCRIMINATOR,
            "discriminator": PAPER | NO_REPLAY | NO_TAGS,
            "caption tags": PAPER | NO_REPLAY | NO_DISCRIMINATOR,
            "both": PAPER | NO_REPLAY,
            "both, and replay": PAPER,
            "all, and seeds": WEB | {"new.seeds": True},
        },
    },
}


def get_config(arguments: str = "parts,15-5") -> ConfigDict:
    return load_config(f"incremental:{arguments.partition(',')[2]}")


def get_sweep(arguments: str = "parts,15-5") -> SweepAxes:
    require_choice("table", table := arguments.partition(",")[0], TABLES)
    return TABLES[table] | {"seed": [0, 1, 2]}
