//! Finds out which reasoning efforts a template knows, and maps the others onto those.

use super::has_string_literal;

/// The values of `reasoning_effort`, from the least to the most.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The template of gpt-oss prints any effort, and the model knows three.
pub const OF_HARMONY: [&str; 7] = ["low", "low", "low", "medium", "high", "high", "high"];
const LOW: usize = 2;
const MEDIUM: usize = 3;

/// For each of [`EFFORTS`], the nearest that the template knows, or the higher of two. `render` gives its prompt for
/// an effort, unless it refuses that.
pub fn nearest_known(source: &str, render: impl Fn(&str) -> Option<String>) -> [&'static str; 7] {
    let (prompts, fallback) = (EFFORTS.map(&render), render("unheard of"));
    let mut known = Vec::from_iter((1..EFFORTS.len()).filter(|&level| {
        prompts[level].is_some() && (prompts[level] != fallback || has_string_literal(source, EFFORTS[level]))
    }));
    if known.is_empty() {
        return EFFORTS;
    }
    // A branch for all other efforts stands for the middle, unless the template names it.
    if fallback.is_some() && known.iter().all(|&level| prompts[level] != fallback) {
        known.extend((MEDIUM..EFFORTS.len()).find(|&level| prompts[level] == fallback));
    }
    let nearest = |level: usize| {
        let best = known.iter().min_by_key(|&&other| (other.abs_diff(level), std::cmp::Reverse(other)));
        *best.unwrap_or(&level)
    };
    let lacks_none = prompts[0].is_none() || prompts[MEDIUM..].contains(&prompts[0]);
    std::array::from_fn(|level| match level {
        0 if lacks_none && prompts[nearest(LOW)] != prompts[0] => EFFORTS[nearest(LOW)],
        0 => EFFORTS[0],
        _ => EFFORTS[nearest(level)],
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{release, template};

    #[test]
    fn each_effort_becomes_the_nearest_that_the_template_knows() {
        let unchanged = EFFORTS.join(" ");
        for (template, expected) in [
            (release("Qwen3.8-27B"), "none low low medium xhigh xhigh xhigh"),
            (release("Qwen3-8B"), &unchanged),
            (release("gpt-oss-20b"), "low low low medium high high high"),
            (template("Effort: {{ reasoning_effort }}"), &unchanged),
            (
                template("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"),
                "low low low high high max max",
            ),
            (
                template("{{ 'little' if reasoning_effort == 'low' else 'much' }}"),
                "low low low medium medium medium medium",
            ),
            (
                template(
                    "{{ reasoning_effort if reasoning_effort in ['none', 'high'] else raise_exception('no') }}",
                ),
                "none high high high high high high",
            ),
        ] {
            assert_eq!(EFFORTS.map(|effort| template.nearest_effort(effort)).join(" "), expected);
        }
    }
}
