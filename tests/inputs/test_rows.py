import json

import pytest

from streamkit_engine.batch.inputs import Row, parse_params
from streamkit_engine.errors import ConfigError

HI = [{"role": "user", "content": "Hi"}]


def system(text):
    return {"role": "system", "content": text}


def test_ids_keep_their_type_and_row_numbers_never_collide(rows_of):
    ids = [{}, {"id": 1}, {}, {"id": "row-1"}, {"custom_id": "c"}, {"id": None}, {"id": 0}]
    rows = list(rows_of([{"prompt": "p", **id} for id in ids]))
    assert [row.id for row in rows] == ["row-row-1", 1, 3, "row-1", "c", 6, 0]
    assert [row.id_given for row in rows] == [False, True, False, True, True, False, True]


def test_a_duplicate_is_found_among_many(refusal):
    message = refusal([{"id": id, "prompt": "p"} for id in [*range(5000), "17"]])
    assert "line 5001: the id '17' is already that of line 18. If the column is only data" in message


def test_the_first_several_problems_come_together(refusal):
    lines = refusal('{"prompt": "fine"}\n{oops\n7\n' + '{"prompt": " "}\n' * 50).splitlines()
    assert "line 2: not valid JSON" in lines[0]
    assert "line 3: expected an object" in lines[1]
    assert "line 11: the prompt is empty" in lines[9]
    assert (lines[10], "--keep-going" in lines[11]) == ("... and more, from line 12 on", True)


def test_rows_past_the_limit_are_not_read(rows_of):
    assert rows_of('"a"\n"b"\n{oops', limit=2).check().count == 2


def test_parameters_go_to_the_provider_in_order_and_data_is_carried(rows_of):
    data = {"user": "ann", "metadata": {"a": 1}, "n": 3, "text": "t", "reasoning": "because", "body": "b"}
    params = {
        "top_p": 1,
        "generationConfig": {},
        "thinking": {"type": "enabled"},
        "tools": [{"z": 1, "a": 2}],
    }
    record = {"prompt": "p", "model": "m", **data, **params, "params": {"user": "bob"}}
    (row,) = rows_of([record])
    assert json.dumps(row.params) == json.dumps({**params, "user": "bob"})
    assert (row.extra, row.model) == (record, "m")


def test_cells_become_their_parameters_types(rows_of):
    header = "prompt,seed,top_p,logprobs,stop,stop_sequences,tool_choice,tools,max_tokens,params,zip\n"
    (row,) = rows_of(header + 'p,7,.5,TRUE,"\n",END,none,[{}],,"{""x"": 1}",007', "in.csv")
    assert row.params == {
        "seed": 7,
        "top_p": 0.5,
        "logprobs": True,
        "stop": "\n",
        "stop_sequences": ["END"],
        "tool_choice": "none",
        "tools": [{}],
        "x": 1,
    }
    assert row.extra["zip"] == "007"


def test_batch_lines_keep_their_whole_body(rows_of):
    chat = {"model": "m", "stream": False, "messages": HI, "user": "u"}
    responses = {"model": "m", "input": "Hi", "instructions": "Be brief"}
    anthropic = {"model": "m", "max_tokens": 9, "system": "Own", "messages": HI}
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "b", "method": "POST", "url": "/v1/responses", "body": responses},
        {"custom_id": "c", "params": anthropic},
    ]
    assert list(rows_of(lines, system="Default")) == [
        Row("a", True, 1, [system("Default"), *HI], {"user": "u"}, "m", lines[0]),
        Row("b", True, 2, "Hi", {"instructions": "Be brief"}, "m", lines[1]),
        Row("c", True, 3, HI, {"max_tokens": 9, "system": "Own"}, "m", lines[2]),
    ]


@pytest.mark.parametrize("indent", [None, 2])
def test_the_body_of_an_anthropic_batch_request(rows_of, indent):
    batch = {"requests": [{"custom_id": id, "params": {"messages": HI}} for id in "ab"]}
    assert [row.id for row in rows_of(json.dumps(batch, indent=indent), "in.json")] == ["a", "b"]


def test_a_rows_own_system_prompt_and_parameters_win(rows_of):
    written = ["Hi", {"prompt": "Hi", "system": "Own", "seed": 2}, {"messages": [system("Own"), *HI]}]
    assert [(row.prompt, row.params) for row in rows_of(written, system="All", params={"seed": 1})] == [
        ([system("All"), *HI], {"seed": 1}),
        ([system("Own"), *HI], {"seed": 2}),
        ([system("Own"), *HI], {"seed": 1}),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "q"}, "no prompt or messages (found 'question')"),
        ({"prompt": 5}, "the prompt must be text"),
        ({"prompt": "p", "messages": HI}, "both prompt and messages"),
        ({"prompt": "p", "Prompt": "q"}, "both 'prompt' and 'Prompt'"),
        ({"messages": []}, "at least one message"),
        ({"messages": ["Hi"]}, "message 1 must be an object with a role"),
        ({"messages": [{"role": "User", "content": "Hi"}]}, "has the role 'User'"),
        ({"prompt": "p", "id": True}, "an id must be text or a number"),
        ({"prompt": "p", "temperature": "hot"}, "temperature must be a number"),
        ({"prompt": "p", "params": [1]}, "params must be an object"),
        ({"url": "/v1/embeddings", "body": {"input": "x"}}, "not a chat endpoint"),
    ],
)
def test_a_bad_row_is_explained(refusal, record, message):
    assert message in refusal([record])


def test_a_template_substitutes_once_and_its_columns_are_data(rows_of):
    table = "City Name,temperature,model,seed\n{model},31 C,T,4\n"
    (row,) = rows_of(table, "in.csv", template='{city name} {temperature} {model} {{"a": 1}}', send=["seed"])
    assert (row.prompt, row.params, row.model) == ('{model} 31 C T {"a": 1}', {"seed": 4}, None)
    assert list(row.extra) == ["City Name", "temperature", "model", "seed"]


def test_a_template_writes_other_values_as_json(rows_of):
    (row,) = rows_of([{"a": ["é", True], "b": None, "id": 3}], template="{a}|{b}|{id}")
    assert (row.prompt, row.id) == ('["é",true]||3', 3)


def test_a_template_wraps_lines_of_text(rows_of):
    assert [row.prompt for row in rows_of("Hi\n", "in.txt", template="Say {prompt}")] == ["Say Hi"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{a.__class__}", "needs 'a.__class__', but a is 'x'"),
        ("{a[0]}", "needs 'a[0]'"),
        ("{a:>999999999}", "needs the column"),
        ("{a} {", "stray {"),
        ("{}", "stray {}"),
        ("{{a}}", "names no {column}"),
        ("{b}", "every column that --template uses is empty"),
    ],
)
def test_a_template_only_substitutes(refusal, template, message):
    assert message in refusal([{"a": "x", "b": ""}], template=template)


def test_param_values_are_json_or_else_text():
    pairs = ["seed=1", 'stop=["a"]', "user=a=b", "store=false", 'x="1"', "empty="]
    expected = {"seed": 1, "stop": ["a"], "user": "a=b", "store": False, "x": "1", "empty": ""}
    assert parse_params(pairs) == expected


@pytest.mark.parametrize("pair", ["seed", "=1", "model=x", "tools=[{", "temperature=warm"])
def test_a_bad_param_is_refused(pair):
    with pytest.raises(ConfigError, match="--param"):
        parse_params([pair])


def test_a_known_param_that_is_no_json_is_read_like_a_cell():
    pairs = ["temperature=.5", "parallel_tool_calls=False", "stop_sequences=END", "stop=END"]
    expected = {"temperature": 0.5, "parallel_tool_calls": False, "stop_sequences": ["END"], "stop": "END"}
    assert parse_params(pairs) == expected


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ([{"a": {"b": "x"}, "turns": ["first", {"c": "last"}], "d.e": "flat"}], "in.jsonl"),
        ('a;turns;d.e\n"{""b"": ""x""}";"[""first"", {""c"": ""last""}]";flat\n', "in.csv"),
    ],
)
def test_a_template_reaches_into_objects_and_lists(rows_of, refusal, content, name):
    (row,) = rows_of(content, name, template="{a.b} {turns[0]} {turns[-1].c} {d.e}")
    assert row.prompt == "x first last flat"
    assert "needs 'turns[2]'" in refusal(content, name, template="{turns[2]}")


def test_a_sharegpt_conversation_is_asked_up_to_its_last_human_turn(rows_of, refusal):
    turns = [{"from": who, "value": who} for who in ("system", "human", "gpt", "Human", "gpt")]
    (row,) = rows_of([{"conversations": turns}])
    assert [message["role"] for message in row.prompt] == ["system", "user", "assistant", "user"]
    assert (row.prompt[-1]["content"], row.extra["conversations"]) == ("Human", turns)
    assert "turn 1 is from 'narrator'" in refusal([{"conversations": [{"from": "narrator", "value": "x"}]}])


def test_any_column_can_be_carried_or_sent(rows_of, refusal):
    written = [{"id": 1, "prompt": "p", "Max Tokens": "many", "user": "ann"}] * 2
    first, second = rows_of(written, carry=["id", "max_tokens"], send=["user"])
    assert (second.id, first.params, first.extra) == (2, {"user": "ann"}, written[0])
    assert "--carry names no column: 'seed'" in refusal([{"prompt": "p"}], carry=["seed"])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("absent.png", "there is no file"),
        ("in.jsonl", "is not a PNG"),
        (".", "there is no file"),
        (7, "a path"),
    ],
)
def test_only_an_image_or_a_pdf_can_be_attached(refusal, cell, message):
    assert message in refusal([{"prompt": "p", "file": cell}], attach=["file"])
