"""Whatever fields a request has, they are refused, or take effect and are safe in a batch."""

import asyncio
import itertools
import json
import random

import pytest

from tests.hf.support import transformers

VALUES = [None, -2, -1, 0, 1e-40, 0.5, 1, 7, 10**400, float("inf"), float("nan"), "1", [1]]
NAMES = ["temperature", "top_k", "top_p", "max_tokens"]


def make_rules(**defaults):
    from glowplug.hf.serving.requests import RequestRules

    return RequestRules(vocab_size=5, max_len=6, defaults=transformers.GenerationConfig(**defaults))


@pytest.fixture
def rules():
    return make_rules(do_sample=True)


def test_settings_are_refused_or_in_range(rules):
    refusals = []
    for name, value in itertools.product(NAMES, VALUES):
        try:
            request = rules.read({name: value})
        except ValueError as error:
            refusals.append((name, str(error)))
            continue
        options = request.sampling | {"max_tokens": rules.max_new_tokens(request, [1, 4])}
        assert [type(options[each]) for each in NAMES] == [float, int, float, int]
        assert 1e-5 <= options["temperature"] <= 1e5
        assert 0 <= options["top_p"] <= 1
        assert 1 <= options["top_k"] <= 5
        assert 1 <= options["max_tokens"] <= 4
    assert len(NAMES) * len(VALUES) - len(refusals) == 19
    assert all(name in message for name, message in refusals)


@pytest.mark.parametrize(
    ("defaults", "body", "expected"),
    [
        ({}, {}, (1.0, 1)),
        ({}, {"temperature": 2}, (2.0, 5)),
        ({}, {"generation_config": '{"do_sample": true, "top_k": 3}'}, (1.0, 3)),
        ({"do_sample": True, "temperature": 0.5, "top_k": 2}, {}, (0.5, 2)),
        ({"do_sample": True}, {"temperature": 0}, (1.0, 1)),
        ({"do_sample": True}, {"generation_config": '{"do_sample": false}'}, (1.0, 1)),
    ],
)
def test_a_request_samples_as_it_or_else_the_model_says(defaults, body, expected):
    sampling = make_rules(**defaults).read(body).sampling
    assert (sampling["temperature"], sampling["top_k"]) == expected


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([1] * 6, "at most 6"), ([5], "token 5")]
)
def test_bad_prompts_are_refused(rules, prompt, message):
    with pytest.raises(ValueError, match=message):
        rules.max_new_tokens(rules.read({}), prompt)


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"logit_bias": {"3": 5}}, "logit_bias"),
        ({"presence_penalty": 0.5}, "presence_penalty, other than 0"),
        ({"n": 2}, "n, other than 1"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"previous_response_id": "a"}, "previous_response_id"),
        ({"generation_config": '{"num_beams": 4}'}, "num_beams"),
        ({"generation_config": "[1"}, "JSON object"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only text"),
        ({"input": [IMAGE]}, "only text"),
        ({"messages": [{"role": "user", "content": 3}]}, "only text"),
        ({"messages": ["hello"]}, "with a role"),
        ({"messages": [{"type": "text"}]}, "with a role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool call"),
        ({"tools": [1]}, "list of objects"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": [1, 2]}, "prompt must be a str"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [1]}, "stop must be"),
        ({"stop": "x" * 1001}, "at most"),
    ],
)
def test_what_would_be_ignored_is_refused(rules, body, message):
    with pytest.raises(ValueError, match=message):
        rules.read(body)


def test_the_usual_defaults_of_clients_are_taken(rules):
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": None, "user": "me", "stop": ""}
    request = rules.read(neutral | {"tools": [{}], "tool_choice": "none", "prompt": "a"})
    assert (request.body, request.stop) == ({"prompt": "a", "stream": False}, ())


def test_a_conversation_with_tools_is_passed_on(rules):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "b"},
    ]
    items = [messages[0], {"type": "function_call_output", "call_id": "c", "output": "b"}]
    for body in {"messages": messages}, {"input": items}:
        assert rules.read(body).body == body | {"stream": False}


def test_a_text_is_cut_at_its_first_stop_string_however_it_is_split():
    from glowplug.hf.serving.stop_strings import StopFinder

    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab", k=rng.randint(1, longest)))

    for _ in range(500):
        pieces, stops = [word(3) for _ in range(4)], [word(5) + "a", word(4) + "b"]
        expected = text = "".join(pieces)
        for end in reversed(range(len(text) + 1)):
            for stop in stops:
                if text[:end].endswith(stop):
                    expected = text[:end].removesuffix(stop)
        finder = StopFinder(stops)
        found = "".join(finder.feed(piece) for piece in pieces if not finder.has_stopped)
        assert found + finder.flush() == expected


def test_a_joined_stream_keeps_reasoning_and_tool_calls():
    from glowplug.hf.serving.answers import StreamError, join_stream

    async def events(*chunks):
        for chunk in chunks:
            yield f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n"

    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    deltas = [{"reasoning_content": "so"}, {"content": "a\n\n\u2028"}, {"content": "b"}]
    deltas.append({"tool_calls": [call | {"index": 0}]})
    chunks = [{"choices": [{"delta": delta, "finish_reason": "tool_calls"}]} for delta in deltas]
    chunks.append({"object": "chat.completion.chunk", "choices": [], "usage": {"total_tokens": 9}})
    message = {"content": "a\n\n\u2028b", "reasoning_content": "so", "tool_calls": [call]}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message | {"role": "assistant"}}
    expected = {"object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 9}}
    assert asyncio.run(join_stream(events(*chunks))) == expected
    with pytest.raises(StreamError, match="broken"):
        asyncio.run(join_stream(events(chunks[0], {"error": "broken"})))
