"""A release of transformers or PEFT that lacks one of the internals."""

import runpy

import peft
import pytest
import transformers
from transformers import core_model_loading

from nmsparse._hf.versions import PEFT, TRANSFORMERS
from nmsparse.torch import PackedLinear, swap_linear_layers
from nmsparse.transformers import with_lora_support


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("module", ["loading", "renaming", "saved_names"])
def test_a_missing_import_names_the_versions(monkeypatch, module):
    monkeypatch.delattr(core_model_loading, "WeightConverter")
    with pytest.raises(ImportError, match=f"WeightConverter.*transformers {TRANSFORMERS.passed}"):
        runpy.run_module(f"nmsparse._hf.{module}")


def test_a_missing_attribute_of_transformers_names_the_versions(monkeypatch, tmp_path):
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1, vocab_size=8))
    swap_linear_layers(model, PackedLinear.from_dense)
    monkeypatch.delattr(transformers.integrations.PeftAdapterMixin, "_hf_peft_config_loaded")
    with pytest.raises(RuntimeError, match=f"_hf_peft_config_loaded.*transformers {TRANSFORMERS.passed}"):
        model.save_pretrained(tmp_path)


def test_a_missing_method_of_peft_names_the_versions(monkeypatch):
    monkeypatch.delattr(peft.LoraConfig, "_register_custom_module")
    with pytest.raises(RuntimeError, match=f"_register_custom_module.*peft {PEFT.passed}"):
        with_lora_support(peft.LoraConfig(target_modules=["0"]))
