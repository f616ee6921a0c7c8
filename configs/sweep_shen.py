"""Tables 2 and 3 of Shen et al. 2018: `sweep_shen:TABLE[,BACKBONE]`.

    webseg sweep --config sweep_shen:2,vgg16 --data VOC2012@train_aug --source folder:WEB \\
        --val VOC2012@val --workdir W
"""

from ml_collections import ConfigDict

from data_prep.errors import require_choice
from webseg_jax.config import SweepAxes, load_config

NO_POSTPROCESSING = {"inference.crf": False, "inference.scales": (1.0,)}
TABLES = {
    "2": {
        "Initial-SEC": NO_POSTPROCESSING | {"use.web": False},
        "Web-SEC": NO_POSTPROCESSING | {"use.web_fcn": False},
        "Web-FCN": NO_POSTPROCESSING | {"use.grabcut": False},
        "GrabCut": NO_POSTPROCESSING,
        "scales and CRF": {},
    },
    "3": {
        **{
            f"{count} a class": NO_POSTPROCESSING | {"filter.per_class": count}
            for count in (4000, 3000, 2000, 1000, 500, 300, 100)
        },
        "no filter": NO_POSTPROCESSING | {"use.filter": False},
    },
}


def get_config(arguments: str = "2") -> ConfigDict:
    return load_config(f"bootstrap:{arguments.partition(',')[2] or 'vgg16'}")


def get_sweep(arguments: str = "2") -> SweepAxes:
    require_choice("table", table := arguments.partition(",")[0], TABLES)
    return {"with": TABLES[table], "seed": [0, 1, 2]}
