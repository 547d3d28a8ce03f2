//! Patterns against a backtracking engine, on every short text.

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

#[test]
fn the_conditions_hold_for_just_the_texts_that_have_a_match() {
    for (pattern, alphabet) in [
        ("ab", "abé"),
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
        let (ours, reference) = (matchers(pattern), SysRegex::new(pattern).unwrap());
        for text in all_texts(alphabet, if alphabet.len() > 4 { 5 } else { 6 }) {
            let expected = reference.find_iter(&text).next().is_some();
            assert_eq!(ours.iter().all(|one| one.is_match(&text)), expected, "{pattern} on {text:?}");
        }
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
