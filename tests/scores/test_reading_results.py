"""A number is read whole or not at all, and mathematics in any of its usual marks."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_kit import extractor
from lora_kit.builtin.scores.mathematics import are_equivalent, final_expression
from support import read_rows, shared

number = extractor("number")
NUMBERS = {
    "4200": [r"\boxed{4{,}200}", r"$4,\!200$", r"4\,200", "4'200", "4.2E+03", r"4.2\times10^{3}", "4.2 \u00d7 10³"],
    "-35": ["It is -$35.", "$-35", r"-\$35", "\u221235", "x=-35", "x = -35", "**-35**", "negative 35", "is -35 °C"],
    "5/8": ["It is 5/8", r"\frac58", r"$\dfrac{5}{8}$", "⅝", ".625", "5 / 8 cup"],
    "-1/3": [r"-\frac{1}{3}", r"\frac{-1}{3}", r"It is $-\frac13$"],
    "3/2": ["1½", "1 1/2", r"1\frac{1}{2}"],
    "1250000": ["1 250 000", "1\u202f250\u202f000", "1.250.000", "1.25 million", "1,250,000.00"],
    "1250.5": ["1.250,50", "1 250,5"],
    "25": [
        "25 cm^2",
        "25 m²",
        r"25\text{ cm}^2",
        r"25^\circ",
        r"25\%",
        "$25/hour",
        "25kg",
        "25th",
        "答案是25",
        "\uff12\uff15",
    ],
    "7": ["3 + 4 = 7", "=> 7", "* 7", "After day 3, 7 are left", "<<3+4=7>>7 weeks", "It is 7!", r"\approx 7", "(7)"],
    "18": [r"\boxed{18} in 3 days", "<answer>\n18\n</answer> 2", "2 steps\n#### 18", "#### Step 2\nSo 18 - not bad"],
    "19": ["<result>19</result>", "<ANSWER>19</ANSWER>", "- 19 apples", "So:\n- 19", "> 19", "It is *19*.", "A$19"],
    "20": [r"\underline{20}", "Answer - 20", "It rose from $5 to $20.", "It is 20...", "3x as many, so n = 20", "20W"],
    "21": [r"In \boxed{}: 21", r"\boxed{21} is in \boxed{}", "#### 21\n\nAny 2 more?", "21 (m²)", "(that is, 21)"],
    "-5": ["It is minus 5", "\u20145", r"\boxed{- 5}", r"\boxed{-\,5}"],
    "5/2": ["2 and a half", "2 and 1/2", "5 over 2"],
    "1500000": ["1.5million", "1.5 Millions", "$1.5m", r"1.5\text{ million}", "150万"],
}
UNREAD = [
    *("2 million 500 thousand", "5 hundred thousand", "square root of 16", "5 squared", "ratio 3 : 4", "0.333..."),
    *("less than 4", "It is not 5", "3 thousandths", "4sqrt(3)"),
    *("2,5", "0,125", "1,2345", "1,00,000", "1_000", "1.2.3", "3 5", "- 35", "--5", "5k", "0.333...", "1/0"),
    *("(2,6)", "(2, 6)", "2, 6", "1,-2", "x = 2 or x = 9", "x=2, y=3", "3-5", "1999-03-04", "1/2/2020", "3:30"),
    *("112_3", "112_{3}", "2^3", "2^{10}", "5²", "3 + 4", "5 -3", "2*5", "2**5", "2 x 9", "5x", "x/2", "3 + 4i"),
    *(r"5\pi", "5π", r"4\sqrt{3}", r"-\sqrt{3}", "sqrt(4)", r"\frac{\pi}{2}", r"\frac{3}{\pi}", r"0.\overline{3}"),
    *("±5", r"x \le 5", "2x + 1 = 7", r"(3, \infty)", r"\{1\pm\sqrt{5},-2\}", r"\boxed{2} or \boxed{9}", r"\boxed{12"),
    *("COVID-19", "none", "1e99999999", "9" * 5000),
]


@pytest.mark.parametrize("value", NUMBERS)
def test_numbers_are_read_whole(value):
    assert {text: number(text) for text in NUMBERS[value]} == dict.fromkeys(NUMBERS[value], Fraction(value))


def test_what_is_ambiguous_or_no_number_is_not_read():
    assert [text for text in UNREAD if number(text) is not None] == []


@st.composite
def spellings(draw):
    """A value, a text that ends in it, and whether that spelling has only one reading."""
    whole, digits = draw(st.integers(0, 10**10)), draw(st.text("0123456789", max_size=4))
    group = draw(st.sampled_from(["", ",", " ", "\u00a0", "\u2009", "'", "{,}", r",\!", r"\,", ".", "_"]))
    point = "," if group == "." else "." if "," in group else draw(st.sampled_from(".,"))
    text, value = f"{whole:,}".replace(",", group) + (point + digits) * bool(digits), Fraction(f"{whole}.{digits}0")
    # 1.250 and 1,250 each have a customary reading, which is not this one.
    if whole < 10**6 and ((group == "." and whole > 999 and not digits) or (point == "," and len(digits) == 3)):
        text, value = str(whole), Fraction(whole)
    is_clear = group not in ("_", ".") and (point == "." or not digits)
    form, other = draw(st.sampled_from(["plain", "slash", "frac", "e", "times"])), draw(st.integers(2, 12))
    if form in ("slash", "frac"):
        text, value = f"{text}/{other}" if form == "slash" else rf"\frac{{{text}}}{{{other}}}", value / other
    elif form != "plain":
        text, value = f"{text}E-{other:02}" if form == "e" else rf"{text} \times 10^{{-{other}}}", value / 10**other
    sign = draw(st.sampled_from(["", "+", "-", "\u2212", "-$", "$-", r"-\$", "€"]))
    frames = ["@", "It is @.", r"$\boxed{@}$", "**@**", "3 + 4 = @ apples", "In 2 steps:\n#### @", "<answer>@</answer>"]
    frame = draw(st.sampled_from(frames))
    return value * (-1 if {"-", "\u2212"} & {*sign} else 1), frame.replace("@", sign + text), is_clear


@settings(max_examples=1500)
@given(spellings())
def test_any_spelling_is_read_rightly_or_refused(case):
    value, text, is_clear = case
    assert number(text) in ([value] if is_clear else [value, None])


def test_gsm8k():
    for row in read_rows(shared("data/gsm8k-train-2000.jsonl")):
        assert number(row["answer"]) == int(row["answer"].rpartition("####")[2].replace(",", ""))


def is_right(reference, text):
    found = final_expression(text)
    return found is not None and are_equivalent(final_expression(reference, must_be_clear=True), found)


MARKS = ["@", r"With 3 cases, $\boxed{@}$.", "I add 2.\n<answer>@</answer>", "After 2 steps we get **@**."]
MARKS += ["First 2 steps.\nAnswer: @", "**Answer:** $@$.", "The answer is $@$. I hope so.", "2 steps\n#### @"]


@pytest.mark.xdist_group("math")
@pytest.mark.parametrize(
    ("reference", "right", "near_misses"),
    [
        ("4", "4.0", [r"4\sqrt{3}", "-4", "4t", r"4\pi", "4 million", "4 or 5", "4!"]),
        ("4", "4 apples", ["4sqrt(3)", "4 root 3", "4 squared", "4 over 5", "4 to 5", "4 Million", "less than 4"]),
        ("5", "*5*", ["negative 5", "not 5", r"5\text{ trillion}", r"5 \text{ or 6}"]),
        ("1250000", "1 250 000", ["251"]),
        ("42", "4.2e1", ["4.2"]),
        ("1.5", "1½", ["1", "0.5"]),
        ("x^4 + 10^{-3}", "x⁴ + 10⁻³", ["x + 10"]),
        ("90", "90°", ["9"]),
        ("2g", "2 g", ["2"]),
        ("2k + 2", "2k+2", ["2002"]),
        ("4:30", "4:30", ["2:15"]),
        ("east", "East", ["seat"]),
        (r"\frac{1}{2^{99}}", "2^{-99}", [r"\frac{1}{2^{98}}", "0"]),
        (r"2\sqrt{7}", r"\sqrt{28}", ["2", "7", r"2\sqrt{6}"]),
        (r"\frac{3\pi}{4}", "3π/4", ["3", r"\frac{3}{4}"]),
        ("x = 2 or x = 9", "9, 2", ["9", "2", "2, 8"]),
        (r"\left( 3, \frac{1}{2} \right)", "(3, 0.5)", ["3", "(0.5, 3)"]),
        ("xy + 1", "1 + xy", ["1", "x + 1"]),
        (r"15\text{ cm}^2", "15", ["2", r"15\text{ cm}^3"]),
        ("52_8", "52_{8}", ["52_9", "8"]),
        (".0000672", "0.0000672", [".0000673"]),
        (r"\text{even}", "even", ["odd"]),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}", ["2"]),
        ("Give the answer in weeks: 21 days / 7 = <<21/7=3>>3 weeks\n#### 3", "3", ["21"]),
    ],
)
def test_mathematics_in_every_mark(reference, right, near_misses):
    for mark in MARKS:
        assert is_right(reference, mark.replace("@", right)), mark
        assert [each for each in near_misses if is_right(reference, mark.replace("@", each))] == [], mark


@pytest.mark.parametrize(
    "text",
    [
        "Let me find the answer:\nShe has 5 and buys 13.\nSo she has 18.",
        "**Answer:** After 3 days she has 18 apples.",
        "Answer: She makes $18 a day.",
        "Answer: 18, since it is twice 9",
        "#### Step 2\nSo \\boxed{18} in 3 days",
    ],
)
def test_the_result_among_other_numbers(text):
    assert final_expression(text) == "18"


@pytest.mark.xdist_group("math")
def test_mathematics_is_compared_from_any_thread():
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda n: is_right(f"{n}/2", f"It is {n // 2}"), range(2, 10))
    assert list(found) == [True, False] * 4
