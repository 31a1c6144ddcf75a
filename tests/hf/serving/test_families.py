"""`glowplug serve` on models with latent attention, with images, and with recurrent layers."""

import pytest

from tests.hf.latent_support import tiny_latent
from tests.hf.media.support import stock_model
from tests.hf.serving.support import generated_answer, save_tiny_tokenizer, serving

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
ON_CPU = "--device", "cpu", "--dtype", "float32", "--cache-tokens", "1024", "--max-tokens", "256"
QUESTION = "w5 w6 w7 w8 w9 w10 w11 w12"


@pytest.mark.parametrize("case", ["deepseek_v3", "gemma4", "qwen3_vl"])
def test_the_answer_is_that_of_stock_generate(case, tmp_path):
    stock = tiny_latent(case) if case == "deepseek_v3" else stock_model(case)
    stock.save_pretrained(tmp_path)
    tokenizer = save_tiny_tokenizer(tmp_path)
    with serving(tmp_path, tmp_path / "log", *ON_CPU) as served:
        # Not a chat, whose answer the server would parse by the family's own markers.
        answer = served.client().completions.create(
            model=served.model, prompt=QUESTION, max_tokens=6
        )
    expected = generated_answer(stock, tokenizer, QUESTION, 6)
    assert answer.choices[0].text.split() == expected.split()


def test_a_hybrid_is_refused(tmp_path):
    stock_model("qwen3_5").save_pretrained(tmp_path)
    save_tiny_tokenizer(tmp_path)
    with serving(tmp_path, tmp_path / "log", *ON_CPU) as served:
        assert served.wait_until_gone() == 2
    assert "state is not keys and values" in served.log
    assert "Traceback" not in served.log
