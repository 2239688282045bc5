"""Hooks: everything that happens around the updates."""

from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.hooks.annealing import (
    AnnealingHook,
    LossWeightAnnealingHook,
    LRAnnealingHook,
    ModelAttributeAnnealingHook,
)
from padertrainer.train.hooks.averaging import WeightAveragingHook
from padertrainer.train.hooks.back_off import BackOffValidationHook
from padertrainer.train.hooks.base import Hook, Priority, TriggeredHook
from padertrainer.train.hooks.checkpoint import CheckpointHook, MilestoneHook, StopTrainingHook
from padertrainer.train.hooks.diagnostics import EpochTimerHook, GradNormHook, WeightNormHook
from padertrainer.train.hooks.emissions import EmissionsTrackerHook
from padertrainer.train.hooks.gradient_statistics import GradientStatisticsHook
from padertrainer.train.hooks.jsonl import JsonlLoggerHook
from padertrainer.train.hooks.profiler import ProfilerHook
from padertrainer.train.hooks.progress import ProgressBarHook
from padertrainer.train.hooks.release import TensorReleaseHook
from padertrainer.train.hooks.rollback import RollbackHook
from padertrainer.train.hooks.scheduler import LRSchedulerHook
from padertrainer.train.hooks.services import Phase, Services, services_of
from padertrainer.train.hooks.summary import SummaryHook
from padertrainer.train.hooks.trackers import MLflowHook, WandbHook
from padertrainer.train.hooks.validation import ValidationHook
from padertrainer.train.hooks.watchdog import WatchdogHook

# padertorch's scripts find these here too.
from padertrainer.train.trigger import EndTrigger, IntervalTrigger  # noqa: F401

__all__ = [
    'AnnealingHook',
    'BackOffValidationHook',
    'CheckpointHook',
    'EmissionsTrackerHook',
    'EpochTimerHook',
    'GradNormHook',
    'GradientStatisticsHook',
    'Hook',
    'JsonlLoggerHook',
    'LRAnnealingHook',
    'LRSchedulerHook',
    'LossWeightAnnealingHook',
    'MLflowHook',
    'MilestoneHook',
    'ModelAttributeAnnealingHook',
    'Phase',
    'Priority',
    'ProfilerHook',
    'ProgressBarHook',
    'RollbackHook',
    'Services',
    'StopTraining',
    'StopTrainingHook',
    'SummaryHook',
    'TensorReleaseHook',
    'TriggeredHook',
    'ValidationHook',
    'WandbHook',
    'WatchdogHook',
    'WeightAveragingHook',
    'WeightNormHook',
    'services_of',
]
