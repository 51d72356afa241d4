"""Loads the model's files that a router needs. `kvbaton check` runs this step of a router's start too."""

from kvbaton.config import ClusterConfig
from kvbaton.model.hub import fetch_model
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.request.planner import Planner


def plan_router(config: ClusterConfig) -> Planner:
    folder = fetch_model(config.model, config.revision, weights=False)
    return Planner(config, folder, Vocabulary.load(folder))
