import pytest

from tc.diagnostics import CompileError
from tc.syntax import read_source, tree
from tc.syntax.parser import parse
from tc.syntax.source import make_source

PROGRAM = "# größer\ndef f(float(N) X) -> (O) {\n    O(i) = X(i)\n}\n"


def body(text):
    return parse(make_source(f"def f() -> () {{\n{text}\n}}", "test.tc"))[0].body


def bracketed(node):
    if isinstance(node, tree.Infix):
        rest = [f" {op} {bracketed(operand)}" for op, operand in zip(node.ops, node.operands[1:])]
        return f"[{bracketed(node.operands[0])}{''.join(rest)}]"
    return node.span.text


@pytest.mark.parametrize(
    ("text", "grouped"),
    [
        ("a - b + c * d % e", "[a - b + [c * d % e]]"),
        ("a || b && c == d | e ^ f & g << h + i", "[a || [b && [c == [d | [e ^ [f & [g << [h + i]]]]]]]]"),
        ("-a * !b<-c", "[[-a * !b] < -c]"),
        ("(a < b) == c", "[(a < b) == c]"),
        ("X.0*.5", "[X.0 * .5]"),
        ("max==min", "[max == min]"),
    ],
)
def test_precedence(text, grouped):
    assert bracketed(body(f"y = {text}")[0].value) == grouped


@pytest.mark.parametrize(
    "statements",
    [
        ["T = f(X)\n(i, j)", "y = 1"],
        ["T = X", "(a, b,) = f(T)"],
        ["T = X", "(a(i), _) max=! f(T)"],
        ["a = b", "min= 3", "m min= 3", "m(i) min=!x"],
        ["y = clamp(x, min=0, max=!b,) where max=3", "g(y)", "a, b = h(y)"],
        ["y = X(c ? a : b : d, *, ...) <=> y(i) where exists X(i), k in c ? 0 : 1:N", "require N > 1"],
    ],
)
def test_where_statements_end(statements):
    assert [statement.span.text for statement in body("\n".join(statements))] == statements


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y = a // b", "write `a / b`"),
        ("y = a ** b", "pow"),
        ("y -= a", r"\+= -x"),
        ("y /= a", r"O\(i\) / x"),
        ("y = A[i]", r"X\(i\)"),
        ("y +=! k where k in 0..2", "0:2"),
        ("y = a < b <= c", "a < b && b <= c"),
        ("y = a \u2212 b", "MINUS SIGN"),
        ("y = \u201ca\u201d", "LEFT DOUBLE QUOTATION MARK.*curly quote"),
        ("y = a\u200bb", "ZERO WIDTH SPACE"),
        ("y = 2x", r"needs its `\*`"),
        ("y = 18446744073709551616", "64 bits"),
        ("y = " + "9" * 5000, "64 bits"),
        ("y = a if c else b", r"\? a : b"),
        ("y + = a", "no space"),
        ("y argmax= a", "argmax=!"),
        ("half = 1", "`half` is reserved"),
        ("y = (a", "expected `\\)`"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(CompileError, match=words) as caught:
        body(text)
    assert "^" in str(caught.value)
    assert caught.value.line in (2, 3)


def test_identifiers_are_normalised_as_python_does():
    assert body("\u00b5 = 1")[0].targets[0].name.id == "\u03bc"


@pytest.mark.parametrize("space", ["\t", "\u00a0", "\u202f", "\r\n", "\r"])
def test_any_space_separates(space):
    assert len(body(f"a{space}={space}b{space}c = d")) == 2


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "f.tc"
    path.write_bytes(PROGRAM.replace("\n", line_end).encode(encoding))
    assert read_source(path) == PROGRAM


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_byte_that_is_not_text_is_located(tmp_path, mark):
    path = tmp_path / "f.tc"
    path.write_bytes(mark + PROGRAM.encode("latin-1"))
    with pytest.raises(CompileError, match=r"f\.tc:1:5: byte 0xf6 is not valid UTF-8"):
        read_source(path)
