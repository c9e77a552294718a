"""The settings of a model in a server: what they refuse, what is in the fingerprint, and where the key goes."""

import pickle

import pytest

import sparkhf
from sparkhf.engine.remote.login import find_endpoint
from sparkhf.errors import UsageError
from sparkhf.spark.jobs.infer.predictions import parse_requests
from tests.helpers.generating import conversation
from tests.helpers.remote import ask, remote_spec
from tests.helpers.scripted_server import scripted

KEY = "sk-very-private"
URL = "http://127.0.0.1:1/v1"


def fingerprint(**values):
    return remote_spec(**values)[1].fingerprint


def test_fingerprint_is_the_name_the_revision_and_the_options():
    plain = fingerprint()
    assert plain == "60d1fa272f24b66e923f51dd122ff1e465e75b4ad98f5272cad992d5b08d57e9"
    limits = {"max_concurrency": 3, "requests_per_minute": 5, "tokens_per_minute": 7, "request_timeout": 9}
    assert fingerprint(endpoint="http://127.0.0.1:2/v1", api_key=KEY, **limits) == plain
    assert fingerprint(chat=True, generation={"max_new_tokens": 256, "do_sample": False, "temperature": 0}) == plain
    changes = [{"model": "n"}, {"revision": "2"}, {"system": "Be brief."}, {"generation": {"temperature": 1}}]
    assert len({plain, *(fingerprint(**change) for change in changes)}) == 5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"endpoint": "host:8000"}, "Give a URL"),
        ({"endpoint": f"http://me:{KEY}@127.0.0.1/v1"}, "takes no login"),
        ({"endpoint": f"http://127.0.0.1/v1?key={KEY}"}, "takes no login"),
        ({"endpoint": "http://127.0.0.1/v1/chat/completions"}, "base URL"),
        ({"endpoint": None, "api_key": KEY}, 'only with "endpoint"'),
        ({"endpoint": None, "max_concurrency": 2}, 'only with "endpoint" or "server"'),
        ({"endpoint": None, "server": f"vllm serve --api-key {KEY}"}, "with {model} and {port}"),
        ({"server": "vllm"}, "not both"),
        ({"api_key": [KEY]}, "as given"),
        ({"token": KEY}, 'takes "api_key"'),
        ({"precision": "fast"}, "server decides"),
        ({"max_length": 100}, "server decides"),
        ({"task": "translation"}, "and not translation"),
        ({"generation": {"num_beams": 2}}, 'cannot have "num_beams"'),
        ({"generation": {"repetition_penalty": 2}}, "extra_body: {repetition_penalty"),
        ({"max_tokens": 2}, 'goes in "generation"'),
        ({"generation": {"max_tokens": 2}}, 'Here it is "max_new_tokens"'),
        ({"generation": {"top_p": 0.5}}, "no effect without sampling"),
        ({"generation": {"extra_body": {"model": "other"}}}, 'cannot set "model"'),
        ({"generation": {"temperature": 0}, "num_generations": 2}, 'need "do_sample"'),
        ({"task": "feature-extraction", "pooling": "cls"}, '"pooling" does not apply'),
        ({"labels": ["a", "b"], "multi_label": True}, "chooses one label"),
        ({"labels": ["a", "A"]}, "letter case"),
        ({"labels": ["a", "b"], "label_descriptions": {"c": "d"}}, "which is no label"),
        ({"schema": '{"type": "string", "minLength": "x"}'}, "no valid JSON Schema"),
    ],
)
def test_setting_that_cannot_work_is_refused_without_showing_a_key(values, message):
    with pytest.raises(UsageError, match=message) as raised:
        remote_spec(**values)
    assert KEY not in str(raised.value)


def test_options_become_the_fields_of_the_request():
    generation = {"max_new_tokens": 7, "stop_strings": "\n", "extra_body": {"repetition_penalty": 1.1}}
    with scripted() as server:
        options = {"template": "{a} {b} {a}", "prefix": "> ", "system": "S", "chat_template_kwargs": {"think": False}}
        ask(f"{server.url}/?api-version=1", [("{b}", "y")], generation=generation, **options)
        ask(server.url, [conversation(("System", "own"), ("user", "u"))], system="S")
        for key in (b"\xffkey1", b"\xffkey1", b"\xffkey2"):
            ask(server.url, [("a", key)], seed=1, generation={"temperature": 0.5, "max_completion_tokens": 9})
    assert server.requests[0][1] == "/v1/chat/completions?api-version=1"
    assert server.bodies[0] == {
        **{"model": "m", "max_tokens": 7, "temperature": 0, "stop": ["\n"], "repetition_penalty": 1.1},
        "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "> {b} y {b}"}],
        "chat_template_kwargs": {"think": False},
    }
    assert [message["content"] for message in server.bodies[1]["messages"]] == ["own", "u"]
    first, same, other = server.bodies[2:]
    assert first == same and first["seed"] != other["seed"] and "max_tokens" not in first


def test_key_comes_from_the_setting_or_the_drivers_environment(monkeypatch):
    with scripted() as server:
        ask(server.url, ["a"])
        monkeypatch.setenv("OPENAI_API_KEY", "from-environment")
        ask(server.url, ["a"])
        ask(server.url, ["a"], api_key=f"{KEY}\n")
    assert [request[2]["Authorization"][7:] for request in server.requests] == ["none", "from-environment", KEY]
    settings, spec, task = remote_spec(api_key=KEY)
    assert KEY not in repr([settings, find_endpoint(settings)]) and KEY.encode() not in pickle.dumps([spec, task])


def test_databricks_login_goes_to_its_own_workspace_alone(monkeypatch, tmp_path):
    with scripted() as workspace, scripted() as other:
        variables = {"HOST": workspace.url[:-3], "TOKEN": "session", "AUTH_TYPE": "pat", "CONFIG_FILE": f"{tmp_path}/x"}
        for name, value in variables.items():
            monkeypatch.setenv(f"DATABRICKS_{name}", value)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        for endpoint in (
            "databricks",
            f"{workspace.url[:-3]}/serving-endpoints",
            f"{other.url[:-3]}/serving-endpoints",
        ):
            assert ask(endpoint, ["a"])[0]["text"] == "A"
    assert [request[1] for request in workspace.requests] == ["/serving-endpoints/chat/completions"] * 2
    assert (workspace.keys, other.keys) == ({"Bearer session"}, {f"Bearer {KEY}"})


def test_prediction_inherits_only_what_suits_where_it_runs():
    predictions = {
        "same": "a",
        "other": {"model": "b", "endpoint": f"{URL}2"},
        "here": {"model": "c", "endpoint": None},
    }
    beside = {"endpoint": URL, "api_key": KEY, "max_concurrency": 3, "precision": "fast"}
    _, requests = parse_requests({"input": "i", "output": "o", "predictions": predictions, **beside})
    settings = [request.settings for request in requests]
    assert [(bool(each.api_key), each.max_concurrency, each.precision) for each in settings] == [
        (True, 3, "exact"),
        (False, 3, "exact"),
        (False, None, "fast"),
    ]
    with pytest.raises(UsageError, match='"max_tokens_to_spend" applies only'):
        parse_requests({"input": "i", "output": "o", "model": "m", "max_tokens_to_spend": 5})


@pytest.mark.parametrize("secret", [{"api_key": KEY}, {"endpoint": f"http://me:{KEY}@127.0.0.1/v1"}])
def test_stage_refuses_to_save_a_key(secret):
    with pytest.raises(UsageError, match="api_key") as raised:
        sparkhf.Transformer("m", **secret)
    assert KEY not in str(raised.value)
