"""Optuna's part in a search: what to try next, and which trial to give up.

Its study is rebuilt from our record of the trials for each question, and its sampler is seeded by the trial's number.
So a resumed search makes the choices that an unbroken one would have made.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardrec.models.errors import import_extra
from shardrec.trainer.study.space import rounded

RANDOM_TRIALS = 6
UNPRUNED_TRIALS = 3

Trial = dict[str, Any]


class OptunaSearch:
    def __init__(self, space: dict[str, Any], cost: Callable[[float], float], seed: int) -> None:
        self.optuna = import_extra("optuna", "tune")
        self.space, self.cost, self.seed = space, cost, seed
        self.distributions = {key: self._distribution(values) for key, values in space.items()}

    def suggest(self, trials: list[Trial]) -> dict[str, Any] | None:
        """Settings that have not been tried, or None if there are none."""
        tried = [trial["settings"] for trial in trials]
        random = np.random.default_rng([self.seed, len(trials)])
        sampler = self.optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=int(random.integers(2**31)))
        with self._study(trials, sampler=sampler) as study:
            settings = self._settings(study.ask(self.distributions).params)
        if settings not in tried:
            return settings
        sizes = [len(v["choices"]) if "choices" in v else v["high"] - v["low"] + 1 for v in self.space.values()]
        with self._study([], sampler=self.optuna.samplers.RandomSampler(int(random.integers(2**31)))) as study:
            for _ in range(30 * int(min(math.prod(sizes), len(trials) + 1))):
                if (settings := self._settings(study.ask(self.distributions).params)) not in tried:
                    return settings
        return None

    def should_prune(self, trials: list[Trial]) -> bool:
        """Whether the last trial is worse than the median of the finished ones were at this validation.

        The first validation does not count: it favours high rates, whatever becomes of them.
        """
        pruner = self.optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS, n_warmup_steps=1)
        with self._study(trials[:-1], pruner=pruner) as study:
            running = study.ask()
            for number, value in enumerate(trials[-1]["history"].values()):
                running.report(self.cost(value), number)
            return running.should_prune()

    @contextmanager
    def _study(self, trials: list[Trial], **parts: Any) -> Iterator[Any]:
        optuna, verbosity = self.optuna, self.optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                study = optuna.create_study(direction="minimize", **parts)
                study.add_trials(self._frozen(trial) for trial in trials if trial["state"] != "failed")
                yield study
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _frozen(self, trial: Trial) -> Any:
        """The first trial has the config's own values, which may lie outside the space."""
        params = {}
        for key, values in self.space.items():
            value = trial["settings"][key]
            if value in values.get("choices", ()):
                params[key] = values["choices"].index(value)
            elif "low" in values and value is not None and values["low"] <= value <= values["high"]:
                params[key] = value
        return self.optuna.trial.create_trial(
            state=self.optuna.trial.TrialState[trial["state"].upper()],
            value=self.cost(trial["value"]),
            params=params,
            distributions={key: self.distributions[key] for key in params},
            intermediate_values=dict(enumerate(map(self.cost, trial["history"].values()))),
        )

    def _distribution(self, values: dict[str, Any]) -> Any:
        kinds = self.optuna.distributions
        if "choices" in values:
            return kinds.CategoricalDistribution(range(len(values["choices"])))
        low, high = values["low"], values["high"]
        kind = kinds.IntDistribution if isinstance(low, int) else kinds.FloatDistribution
        return kind(low, high, log=0 < 10 * low <= high)

    def _settings(self, params: dict[str, Any]) -> dict[str, Any]:
        settings = {}
        for key, values in self.space.items():
            value = params[key]
            if "choices" in values:
                value = values["choices"][value]
            elif isinstance(value, float) and values["low"] <= rounded(value) <= values["high"]:
                value = rounded(value)
            settings[key] = value
        return settings
