"""File and directory names in a work directory and in the feature cache."""

import re

CONFIG_FILE = "config.json"
RESULTS_FILE = "results.json"
VERSIONS_FILE = "versions.json"
REPORT_FILE = "report.html"
TRAINING_HASHES_FILE = "trained_on.json"
MODEL_DIRECTORY = "model"
EARLIER_MODELS_DIRECTORY = "earlier-models"
STAGES_DIRECTORY = "stages"
CRAWL_DIRECTORY = "crawl"
REPLAY_DIRECTORY = "replay"
NEGATIVES_DIRECTORY = "negatives"
FEATURES_DIRECTORY = "features"  # The feature cache that several hosts share.
SWEEP_POINTS_DIRECTORY = "points"
REVIEW_DIRECTORY = "review"
STAGE_DIRECTORY_PATTERN = re.compile(r"(?P<name>.+)-(?P<digest>[0-9a-f]{16})")

# In the review directory.
DECISIONS_FILE = "decisions.json"
REVIEW_INDEX_FILE = "images.jsonl"
CERTAINTIES_FILE = "certainties.json"

# In a stage's directory.
CHECKPOINTS_DIRECTORY = "checkpoints"
COMPLETION_MARKER_FILE = "done.json"  # Written last.

FEATURE_FILE_PATTERN = "??/*.features"
