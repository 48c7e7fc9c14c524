"""The flat settings, the configs that are built from them, and their listing."""

from typing import Annotated

import pytest
from pydantic import Field

from longplay import InputError
from longplay.settings import Settings, describe_settings
from longplay.settings.algorithms import DORLConfig, DRNConfig, DRRMConfig, EmbeddingConfig
from longplay.settings.spec import AlgorithmConfig, Stage
from longplay.settings.training import collect_key_annotations


def get_listed_keys(agent=None):
    return {key for key, _, _ in describe_settings(agent)}


def test_values_are_parsed_from_strings():
    settings = Settings().apply_overrides({"surface": "page", "effort": "0.5", "also": "windows, memory"})
    assert settings.surface == "page"
    assert settings.effort == 0.5
    assert settings.also == ("windows", "memory")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"colour": "red"}, "Unknown setting 'colour'.*surface"),
        ({"effort": "nan"}, "effort cannot be 'nan'"),
        ({"width": 12}, "width cannot be 12"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(overrides, message):
    with pytest.raises(InputError, match=message):
        Settings().apply_overrides(overrides)


def test_each_config_has_its_own_defaults():
    assert Settings().build_config(DRNConfig).discount == 0.4
    assert Settings().build_config(DORLConfig).discount == 0.9
    assert ("discount", "0.4") in [(key, default) for key, default, _ in describe_settings("drn")]


def test_an_explicit_value_overrides_the_defaults_of_the_paper_recipe():
    settings = Settings().apply_overrides({"recipe": "paper", "discount": 0.9})
    config = settings.build_config(DRNConfig)
    assert config.discount == 0.9
    assert config.activeness_weight == 0.05


def test_recorded_defaults_do_not_reach_another_agent():
    recorded_settings = Settings().record_config(Settings().build_config(DRRMConfig))
    assert recorded_settings.history == 5
    assert recorded_settings.build_config(DORLConfig).history == 3
    assert recorded_settings.apply_overrides({}).build_config(DORLConfig).history == 3


def test_an_agent_lists_only_the_settings_that_it_reads():
    assert get_listed_keys() > set(Settings.model_fields)
    assert {"encoder", "entropy_weight"} & get_listed_keys("mopo") == {"encoder"}
    assert {"ease_memory_mb", "pessimism"} & get_listed_keys("ease") == {"ease_memory_mb"}


@pytest.mark.parametrize(
    ("overrides", "first_affected_stage"),
    [
        ({"history": 2}, Stage.DATASET),
        ({"width": 8}, Stage.HEAD),
        ({"discount": 0.1}, Stage.VALUE),
        ({"conservatism": 2}, Stage.AGENT),
        ({"exploration": "none"}, Stage.SERVING),
    ],
)
def test_a_key_changes_the_cache_keys_from_its_stage_onwards(overrides, first_affected_stage):
    default_config = Settings().build_config(DRNConfig)
    changed_config = Settings().apply_overrides(overrides).build_config(DRNConfig)
    for stage in Stage:
        is_changed = changed_config.get_cache_key(stage) != default_config.get_cache_key(stage)
        assert is_changed == (stage >= first_affected_stage)


def test_two_definitions_of_one_key_are_rejected():
    class ConflictingConfig(AlgorithmConfig):
        width: Annotated[int, Field(default=3, description="Another meaning.")]

    with pytest.raises(TypeError, match="ConflictingConfig redefines the key 'width'"):
        collect_key_annotations([EmbeddingConfig, ConflictingConfig])
