//! Patterns against a backtracking engine, on every short text.

use fastrand::Rng;
use regex::Regex;
use tokenizers::utils::SysRegex;

use super::*;

fn all_texts(alphabet: &str, longest: usize) -> Vec<String> {
    let longer = |texts: &Vec<String>| {
        Some(
            texts.iter().flat_map(|text| alphabet.chars().map(move |next| format!("{text}{next}"))).collect(),
        )
    };
    std::iter::successors(Some(vec![String::new()]), longer).take(longest + 1).flatten().collect()
}

fn matchers(pattern: &str) -> Vec<Regex> {
    conditions(pattern, &Fuel::default())
        .expect(pattern)
        .iter()
        .map(|one| Regex::new(&anchored(one)).unwrap())
        .collect()
}

fn assert_agrees(pattern: &str, texts: &[String]) {
    let (ours, reference) = (matchers(pattern), SysRegex::new(pattern).expect(pattern));
    for text in texts {
        let expected = reference.find_iter(text).next().is_some();
        assert_eq!(ours.iter().all(|one| one.is_match(text)), expected, "{pattern} on {text:?}");
    }
}

/// A letter comes before each look-ahead, since a leading one anchors its pattern.
fn random_pattern(rng: &mut Rng, depth: usize) -> String {
    let (kind, letter) = (rng.usize(..if depth == 0 { 4 } else { 11 }), rng.char('a'..='c'));
    let mut inner = || random_pattern(rng, depth - 1);
    match kind {
        0 => "^".into(),
        1 => "$".into(),
        2 => letter.into(),
        3 => format!("a{letter}"),
        4 | 5 => inner() + &inner(),
        6 => format!("{}|{}", inner(), inner()),
        7 => format!("({}|{})", inner(), inner()),
        8 => format!("({letter}{})*", inner()),
        9 => format!("{letter}(?={})", inner()),
        _ => format!("{letter}(?!{})", inner()),
    }
}

#[test]
fn the_conditions_of_random_patterns_hold_too() {
    let (mut rng, texts) = (Rng::with_seed(1), all_texts("abc", 4));
    for _ in 0..1000 {
        assert_agrees(&random_pattern(&mut rng, 4), &texts);
    }
}

#[test]
fn the_conditions_hold_for_just_the_texts_that_have_a_match() {
    for (pattern, alphabet) in [
        ("ab", "abé"),
        ("ab|ca", "abc"),
        ("^(ab|ca)", "abc"),
        ("(ab|ca)b$", "abc"),
        ("^a+$|^b$|bb", "abc"),
        ("(^a|b)c(a$|b)", "abc"),
        ("^$|a?^b|a$b?", "abc"),
        (r"^(?!\.)(?!.*\.\.)[a.]*a@(a\.)+a{1,2}$", "a.@"),
        (r"^(?=.*[a-z])(?=.*\d)(?!.*é).{3,}$", "a1é."),
        (r"^(?=.{1,3}\.?$)a+(\.a+)*\.?$", "a."),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)", "-.01"),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", "P1WDTH"),
        ("^(?:(?!ab).)*$", "abc"),
        ("^a(?=b(?!a))|c(?!$)", "abc"),
        (r"\ba\Bb\b", "ab -"),
        ("^(?=a)(?!a)", "ab"),
    ] {
        assert_agrees(pattern, &all_texts(alphabet, if alphabet.len() > 4 { 5 } else { 6 }));
    }
}

#[test]
fn javascript_s_syntax_is_read() {
    for (pattern, good, bad) in [
        (r"^[\w-.]+\/[^\s[\]]$", "a-./é", "a/["),
        (r"^[a&&b~~+--]{,4}$", "&~,-", "c"),
        (r"^{\d}[^]\<(?<stop>a)\0$", "{1}\n<a\0", "{٣}\n<a\0"),
        (r"^[.-\d][[:upper:]]\u00e9\p{Lu}\Z", "-AéÉ", "/AéÉ"),
    ] {
        assert_eq!(
            [good, bad].map(|text| matchers(pattern).iter().all(|one| one.is_match(text))),
            [true, false],
            "{pattern}"
        );
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_cause() {
    for (pattern, phrase) in [
        ("(?<=a)b", "look-behinds"),
        (r"(a)\1", "backreferences"),
        ("[a", "not closed"),
        ("^(?!.*a.{20}$)", "too"),
        ("a(?!b{100000})", "too complex"),
    ] {
        let message = format!("{:#}", conditions(pattern, &Fuel::default()).expect_err(pattern));
        assert!(message.contains(phrase), "{message}");
    }
}
