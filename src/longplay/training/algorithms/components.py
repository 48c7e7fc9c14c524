"""The networks of DRN, IDQN and DRRM as extra candidate scorers, which the setting `also` requests."""

from collections.abc import Sequence
from functools import partial

from longplay.agents.drn.network import DuelingNetwork
from longplay.agents.drrm.fit import create_drrm_reader, fit_actor
from longplay.agents.idqn import IDQNNetwork
from longplay.agents.rankers.fit import BodyFactory, fit_ranker, fit_response_network
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import FitContext, FitResult, TrainingData
from longplay.scorers.fitters import ScorerFitter
from longplay.settings.algorithms import DRNConfig, DRRMConfig, IDQNConfig, RankerConfig
from longplay.settings.spec import ScorerTraits
from longplay.training.algorithms.rankers import NO_RETRIEVERS, fit_retrievers, get_ranker_dataset
from longplay.training.job import TrainingJob


def build_component_fitters(job: TrainingJob, names: Sequence[str], budget: TimeBudget) -> dict[str, ScorerFitter]:
    """Returns a fitter for each component in `names`, or none if the training split of `job` has no likes.

    `budget` limits the fitting of the retriever that the components need.
    """
    if not names or not job.data.is_liked[~job.shared.ranker_validation_mask].any():
        return {}
    # A component is a supervised model, whatever the recipe.
    settings = job.data.settings.apply_overrides({"recipe": "strong", "warm_start": True})
    component_job = job._replace(data=job.data._replace(settings=settings))
    return {name: _FITTER_BUILDERS[name](component_job, budget) for name in names}


def _build_windows_fitter(job: TrainingJob, budget: TimeBudget) -> ScorerFitter:
    config = job.data.settings.build_config(DRNConfig)
    create_body = partial(DuelingNetwork.initialize, dueling=config.dueling)
    return _build_ranker_fitter(job, config, create_body, "drn", budget)


def _build_towers_fitter(job: TrainingJob, budget: TimeBudget) -> ScorerFitter:
    config = job.data.settings.build_config(IDQNConfig)
    create_body = partial(IDQNNetwork.initialize, dueling=config.dueling, time_order=config.time_order)
    return _build_ranker_fitter(job, config, create_body, "idqn", budget)


def _build_ranker_fitter(
    job: TrainingJob, config: RankerConfig, create_body: BodyFactory, label: str, budget: TimeBudget
) -> ScorerFitter:
    retrievers = fit_retrievers(job, budget) if job.data.feedback_type == "choice" else NO_RETRIEVERS
    fit_network = partial(fit_response_network, create_body, label)
    fit = partial(fit_ranker, fit_network, get_ranker_dataset(job, config), retrievers)
    return ScorerFitter(fit, ScorerTraits(reads_item_features=True))


def _build_memory_fitter(job: TrainingJob, budget: TimeBudget) -> ScorerFitter:
    full_data = job.data
    validation_mask = job.shared.ranker_validation_mask
    config = full_data.settings.build_config(DRRMConfig)

    def fit_warm_start(data: TrainingData, context: FitContext) -> FitResult:
        data = data._replace(settings=full_data.settings)
        return fit_actor(data, context, config, create_drrm_reader, full_data, validation_mask, False)

    return ScorerFitter(fit_warm_start)


_FITTER_BUILDERS = {"windows": _build_windows_fitter, "towers": _build_towers_fitter, "memory": _build_memory_fitter}
