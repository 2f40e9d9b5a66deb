"""Writes how transformers renders small templates, and how a tokenizer's side files change its tokens.

Run it with `benches/peers/run tests/data/prompts/generate.py`.
"""

import json
import shutil
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

HERE = Path(__file__).parent
MODEL = HERE.parent / "reference/models/llama"
VARIABLES = {
    "s": " a-b-é c\u001f",
    "small": 1e-7,
    "d": {"b": "<é😀>, 'y'\n\u007f", "a": [1, 2.0, 1e-5, 1e16, None, True], "e": {}, "l": []},
    "people": [{"name": "b", "age": 2}, {"name": "a", "age": 3}],
}
EXPRESSIONS = """
d|tojson ;; d|tojson(indent=2) ;; d|tojson(indent=0) ;; d|tojson(indent='--') ;; d|tojson(true) ;; d|tojson(false, 1)
d|tojson(sort_keys=true, separators=(',', ':'), ensure_ascii=true) ;; d|tojson(indent=none) ;; s|tojson
{1: 2, true: 1, 2.5: none, none: (1,)}|tojson ;; nothing|tojson ;; d|tojson(colour=1) ;; '"' + s|safe + '<'
'a'|safe ~ '<' ~ ([1] + [2]) ~ (1 + 2) + '>' ;; 'a'|safe + 1 ;; 'one two three four'|truncate(6, killwords=true)
d ;; d|string ;; d.a|join(', ') ;; small ;; 'x' ~ small ~ d.a ;; small|string ;; 123456789.0 * 1e8 ;; 0.0001 ;; 1 / 4
(1,) ;; (1, 'a') ;; d.items()|list ;; none ;; true ;; nothing ;; ["it's", 'a "b"', '\\\\'] ;; 3 // 2 ;; 2 ** 3
'%s!' % s ;; '%s=%d' % ('a', 3) ;; '%(name)s' % people[0] ;; '%05.1f%%' % 2.55 ;; 7 % 3 ;; -7 % 3 ;; 2 * 7 % 4 % 3
(1 + 6) % (1 + 2) + 1 ;; '%s' % s|upper ~ '%' ~ (1 ~ 2) ;; 'a' ~ 5 % 3 ~ nothing ~ none ;; 1 ~ 2 == '12'
'%s'|format(3) ;; '{} {x}'.format(1, x=2) ;; '%s' % [1]
s.rsplit('-', 1) ;; s.rsplit() ;; s.rsplit(none, 1) ;; s.split(maxsplit=1) ;; s.split('-', -1) ;; s.split(sep='-')
''.split() ;; ''.split(',') ;; s.split('') ;; s.partition('-') ;; s.rpartition('-') ;; s.rpartition('?')
s.removeprefix(' a') ;; s.removesuffix('?') ;; s.index('c') ;; s.rindex('-') ;; s.index('?') ;; s.find('-', 3)
s.find('?', 1) ;; s.rfind('-', 0, -4) ;; s.count('-', 3) ;; s.startswith('a', 1) ;; s.endswith(('x', 'é'), 0, 6)
s.strip() ;; s.lstrip(' a') ;; s.rstrip() ;; s|trim ;; s|trim(' a') ;; none|trim ;; nothing|trim ;; d.l|trim
'a'.ljust(3, '.') ;; 'a'.rjust(3) ;; 'ab'.center(5, '*') ;; 'a'.center(4, '*') ;; '-5'.zfill(4) ;; 'a'|center(5)
"it's a_b".title() ;; "it's a_b"|title ;; 'aB'.swapcase() ;; 'Aß'.casefold() ;; 'A B'.istitle() ;; '12'.isdecimal()
'aB c'.capitalize() ;; 'a\\nb\\r\\n'.splitlines() ;; s.replace('-', '+', 1) ;; '-'.join(['a', 'b']) ;; s[::-1] ;; s[-3:]
d.a.index(2) ;; d.a.count(none) ;; d.copy().l ;; d.get('z', 1) ;; d.keys()|list ;; d|dictsort|first ;; d|length
none is iterable ;; nothing is iterable ;; s is iterable ;; 1 is iterable ;; s is sequence ;; d is sequence
none is sequence ;; d is mapping ;; 1 is number ;; s is string ;; nothing is none ;; 'a' in s ;; 'a' in d
people|join('+', attribute='name') ;; people|map(attribute='age')|sum ;; (people|sort(attribute='name'))[0]
people|selectattr('age', 'gt', 2)|list ;; people|rejectattr('name', 'equalto', 'a')|list|length ;; s|wordcount
'a\\nb'|indent(2) ;; 'one two three four'|truncate(9) ;; '<b>a</b>'|striptags ;; '3'|int + 1 ;; 2.567|round(1)
nothing|default('x') ;; ''|default('x', true) ;; nothing|length ;; [2, 1, 2]|unique|list ;; 'ab'|list ;; 'a' * 2
range(3)|list ;; d.a[:2] + [3] ;; 'a' if nothing ;; 'a' + 1 ;; raise_exception('no') ;; bos_token ;; eos_token
"""
STATEMENTS = [
    "a\r\n  {% if true %}\r\nb\r\n  {% endif %}\r\nc\rd\r\n",
    "{%- generation -%} x {%- endgeneration %}\ny",
    "{% for m in messages[::-1] %}\n{{ m.role }}{% break %}\n  {% endfor %}\n",
    "{% raw %}{{ a % b ~ c }}{% endraw %} é {# a % b #}{{ 'é%s' % 'é' }}",
    "{% set n = namespace(a='') %}{% for i in range(4) if i % 2 %}{% set n.a = n.a ~ i %}{% endfor %}{{ n.a }}",
    "{% macro f(x, y=1 ~ 2) %}{{ x ~ y }}{% endmacro %}{{ f(small) }}",
    "{% set comma = joiner(';') %}{% for k, v in d|items %}{{ comma() }}{{ k }}{{ loop.cycle(1, 2) }}{% endfor %}",
    "{% if tools is none and documents is none and add_generation_prompt %}all set{% endif %}",
    "{{ " + "~".join("7" * 200) + " }}",
]

LISTED = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False}
NEW = {"384": {**LISTED, "content": "<new>", "special": False}, "385": {**LISTED, "content": "<x>", "special": True}}
OTHER_END = {"special_tokens_map.json": {"eos_token": {**LISTED, "content": "<|im_start|>"}, "sep_token": "<x>"}}
# Each case has changes to tokenizer_config.json, and further files to put beside it.
TOKENIZERS = [
    ({}, {}),
    ({"added_tokens_decoder": NEW}, {}),
    ({"added_tokens_decoder": {"384": {**NEW["384"], "lstrip": True, "rstrip": True}}, "bos_token": "<new>"}, {}),
    ({"added_tokens_decoder": NEW}, OTHER_END),
    ({}, OTHER_END),
    ({}, {"added_tokens.json": {"<x>": 385, "<new>": 384}}),
    ({"additional_special_tokens": ["<x>"]}, {"added_tokens.json": {"<x>": 384, "<new>": 385}}),
    ({"additional_special_tokens": ["<x>", "<new>"], "mask_token": "<new>"}, {}),
    ({}, {"special_tokens_map.json": {"additional_special_tokens": ["<x>"]}}),
    ({"extra_special_tokens": {"boi_token": "<x>"}, "image_token": "<new>"}, {}),
    ({"split_special_tokens": True}, {}),
]
NAMES = "{{ [bos_token, eos_token, pad_token, sep_token, mask_token, boi_token, image_token]|join(',') }}"
TEXT = "a <new> b<x><|im_end|>"


def render(tokenizer, template):
    try:
        chat = [{"role": "user", "content": "?"}]
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        return tokenizer.apply_chat_template(chat, **options, **VARIABLES)
    except Exception:
        return None


def with_files(changes, files):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(MODEL / "tokenizer.json", folder)
        config = json.loads((MODEL / "tokenizer_config.json").read_text())
        del config["chat_template"]
        files = {**files, "tokenizer_config.json": {**config, **changes}}
        for name, contents in files.items():
            Path(folder, name).write_text(json.dumps(contents))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    decoded = tokenizer.decode(ids, skip_special_tokens=True)
    return {"files": files, "names": render(tokenizer, NAMES), "ids": ids, "decoded": decoded}


def write(name, head, cases):
    lines = [json.dumps(line, ensure_ascii=False) + "\n" for line in [head, *cases]]
    (HERE / name).write_text("".join(lines))


plain = AutoTokenizer.from_pretrained(MODEL)
expressions = EXPRESSIONS.strip().replace("\n", " ;; ").split(" ;; ")
templates = ["{{ " + expression + " }}" for expression in expressions] + STATEMENTS
write("templates.jsonl", VARIABLES, [[template, render(plain, template)] for template in templates])
write("tokenizers.jsonl", {"template": NAMES, "text": TEXT}, [with_files(*case) for case in TOKENIZERS])
