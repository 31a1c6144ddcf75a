"""A name with terminal escapes is shown as text, in a warning, a log line or an error."""

import json
import logging
import traceback

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug._util.messages import give_warning, printable_errors, with_printable_errors

NAME = "x\x1b[2J\x9b\r\u202ey"
SHOWN = r"x\x1b[2J\x9b\r\u202ey"


def with_nan():
    layer = nn.Linear(16, 16)
    nn.init.constant_(layer.weight, torch.nan)
    return layer


def shown(error):
    return "".join(traceback.format_exception(error))


def test_a_warning_is_text_and_points_at_the_caller():
    with pytest.warns(UserWarning, match="no module") as caught:
        give_warning(f"no module {NAME}\n", UserWarning, stacklevel=1)
    assert (str(caught[0].message), caught[0].filename) == (rf"no module {SHOWN}\n", __file__)


def test_a_wrapped_function_s_warning_still_points_at_its_caller():
    def entry_point():
        give_warning("careful", UserWarning, stacklevel=2)

    with pytest.warns(UserWarning, match="careful") as caught:
        with_printable_errors(entry_point)()
    assert caught[0].filename == __file__


def test_the_records_of_every_logger_of_the_package_are_text(caplog):
    logging.getLogger("glowplug.any.file").warning("100%% of %s\nand more", NAME)
    logging.getLogger("other").warning("%s", NAME)
    assert caplog.messages == [f"100% of {SHOWN}\nand more", NAME]


def test_an_error_and_its_causes_are_text_and_keep_their_types():
    def fail():
        try:
            raise OSError(NAME)
        except OSError as error:
            raise TypeError(f"bad {NAME}") from error

    with pytest.raises(TypeError) as caught, printable_errors():
        fail()
    assert shown(caught.value).count(SHOWN) == 2
    assert "\x1b" not in shown(caught.value)


def test_a_refused_reload_names_its_module_as_text():
    model = nn.ModuleDict({NAME: gp.Linear(torch.ones(16, 16))})
    with pytest.raises(ValueError, match="must be") as caught:
        gp.WeightManager(model).reload({f"{NAME}.weight": torch.ones(3, 16)})
    assert SHOWN in str(caught.value)
    assert "\x1b" not in shown(caught.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: gp.convert(nn.ModuleDict({NAME: with_nan()}), "fp8_channel"),
        lambda model: gp.QuantizedWeight.from_checkpoint({}, NAME),
        lambda model: model.load_state_dict({f"{NAME}.glowplug_version": torch.tensor(1)}, False),
    ],
)
def test_other_entry_points_name_a_module_as_text(call):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call(nn.ModuleDict({NAME: gp.Linear(torch.ones(16, 16))}))
    assert SHOWN in str(caught.value)
    assert "\x1b" not in shown(caught.value)


def test_loading_shows_a_config_s_text_as_text(tmp_path):
    hf = pytest.importorskip("glowplug.hf", exc_type=ImportError)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": NAME}))
    with pytest.raises(ValueError, match=r"x\\x1b") as caught:
        hf.load(tmp_path)
    assert "\x1b" not in shown(caught.value)
