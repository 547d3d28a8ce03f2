"""Compares Jinja's tests, filters, methods and operators in sconce with those of jinja2, on values of every kind.

usage: jinja.py BASE_URL

Wherever jinja2 renders an expression, sconce has to give the same text, but for those that are KNOWN.
The server is as for templates.py.
"""

import copy
import sys

import httpx
from templates import ours, theirs

VALUES = {
    "null": None,
    "yes": True,
    "zero": 0,
    "count": 7,
    "real": 2.5,
    "tiny": 1e-07,
    "empty": "",
    "digits": "12",
    "text": " it's a,b\n\n  Two-wOrds ß\r\n\x1f",
    "nothing": [],
    "words": ["b", "A", "b"],
    "numbers": [3, 1e22, 2],
    "mixed": [None, False, 1e-07, "it's", 'a"b', "'\"\\\n\t\x00\x7f\xa0\u200bé🦙", {"k": [1]}],
    "rows": [{"role": "user", "n": 2}, {"role": "tool", "n": 1, "name": None}],
    "bare": {},
    "table": {"b": 1, "A": None, "type": "x", "items": [1], "get": 2},
}
TESTS = """defined undefined none boolean true false number integer float string sequence iterable mapping callable
    lower upper odd even divisibleby(7) eq(7) ne(7) in(words) sameas(none) sameas(true)"""
FILTERS = """string length count list first last reverse|list sort sort(reverse=true) unique|list min max sum join
    join(',') join(',',attribute='role') trim trim('1') upper lower title capitalize replace('a','b') replace('b','',1)
    int int(5) float abs round default('d') default('d',true) items|list dictsort
    dictsort(by='key',reverse=true) tojson tojson(indent=2) tojson(false,2) safe e indent indent(2,true) indent('>')
    center(9) wordcount truncate(9) truncate(9,true,'.',0) map('string')|list map('upper')|join map('tojson')|join
    map(attribute='role')|list map(attribute='name',default='-')|list select|list reject('none')|list
    select('string')|list selectattr('role','equalto','user')|list selectattr('name','defined')|list
    rejectattr('role','in',['tool'])|list sort(attribute='n') sum(attribute='n') batch(2)|list slice(2)|list
    groupby('role')|map('first')|list format string|length"""
METHODS = """strip() lstrip() rstrip() strip('1') split() split(',') split(',',1) split(none,1) split('\\n',maxsplit=1)
    rsplit() rsplit(',',1) rsplit(none,1) splitlines() splitlines(true) partition(',') rpartition('#') title() upper()
    lower() capitalize() startswith('1') startswith(('a','1')) endswith('2') find('a') find('a',8) rfind('a')
    index('b') rindex('b') count('b') replace('a','b') removeprefix('1') removesuffix('2') isdigit() isalpha() isspace()
    zfill(4) ljust(4) rjust(4,'.') join(['a','b']) format() get('b') get('z') get('A',1) get('z',none) keys()|list
    values()|list items()|list copy()"""
EXPRESSIONS = [
    *(f"V is {test}" for test in TESTS.split()),
    *(f"V | {name}" for name in FILTERS.split()),
    *(f"V.{method}" for method in METHODS.split()),
    *("V", "[V]", "(V,)", "{'k': V}", "not V", "V or 'o'", "V and 'a'", "'y' if V else 'n'", "'y' if V", "V ~ '.'"),
    *("V + V", "V * 2", "V / 2", "V // 2", "V % 2", "-V", "V ** 2", "V == 1", "V == none", "V != ''", "V < V"),
    *("V[0]", "V[-1]", "V[9]", "V[1:]", "V[::-1]", "V[:-1]", "V.b", "V['type']", "V.z is defined", "'b' in V"),
    *("-count ~ V ~ count * 2 ~ [V ~ 1]", "V ~ 1 if V is not none else 2 ~ V", "'%s' % V ~ V", "V[1:] is sequence"),
    *("{1: V, none: 2, false: 3} | tojson", "'%s %d' % (V, 3)", "cycler(V, 2).next()", "'a' + V | string ~ 1"),
    *("V in words", "V not in table", "'%s!' | format(V)", "'{}!'.format(V)", "'%s!' % (V,)", "dict(a=V)"),
]
STATEMENTS = [
    *("{{ " + expression + " }}" for expression in EXPRESSIONS),
    "{% for x in V %}{{ loop.index0 }}{{ x }}{{ loop.last }}{{ loop.previtem }};{% else %}none{% endfor %}",
    "{% for x in V if x %}{{ loop.length }}{{ loop.revindex }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% set ns = namespace(a=V) %}{% for x in [1] %}{% set ns.a = [ns.a] %}{% set y = 1 %}{% endfor %}{{ ns.a }}{{ y }}",
    "{% macro m(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{{ m(V) }}{{ m(b=V, a=1) | length }}",
    "{% set block %} {{ V }} {% endset %}{{ block | trim }}{% filter upper %}{{ V }}{% endfilter %}",
    "{% set comma = joiner('|') %}{% for x in V %}{{ comma() }}{{ x }}{% endfor %}",
]
BETWEEN = "\x01"
# minijinja does no arithmetic on booleans, and gives a macro's default for an argument that is undefined.
KNOWN = ("{{ yes | abs }}", "{{ yes | round }}", "{{ -yes }}", "m(b=missing")


def main() -> int:
    server = httpx.Client(base_url=sys.argv[1], trust_env=False)
    messages = [{"role": "user", "content": ""}]
    settings = {"chat_template_kwargs": VALUES}
    alike = failed = 0
    for statement in STATEMENTS:
        wanted = {}
        for name in [*VALUES, "missing"]:
            # Copied, since the filter `indent` adds to a list in place.
            variables = copy.deepcopy(VALUES | named(name))
            text = theirs(statement.replace("V", "v"), messages, {"chat_template_kwargs": variables})
            source = statement.replace("V", name)
            if text is not None and not any(known in source for known in KNOWN):
                wanted[source] = text
        if ours(server, BETWEEN.join(wanted) + BETWEEN, messages, settings) == BETWEEN.join(wanted.values()) + BETWEEN:
            alike += len(wanted)
            continue
        for source, text in wanted.items():
            if (got := ours(server, source, messages, settings)) != text:
                failed += 1
                print(f"FAIL {source}: jinja2 {text!r}, sconce {got!r}")
    print(f"jinja: {alike} rendered alike, {failed} differ")
    return 1 if failed or not alike else 0


def named(name: str) -> dict[str, object]:
    """The value as `v`, so that jinja2 compiles each statement once."""
    return {"v": VALUES[name]} if name in VALUES else {}


if __name__ == "__main__":
    sys.exit(main())
