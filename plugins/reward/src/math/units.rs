//! Decides whether the words after an answer are a unit, and whether two units are compatible.

/// The known units, separated by commas. Each entry lists one unit's spellings, without a plural `s`.
const KNOWN_UNITS: &str = "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, \
    in inch inche, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, \
    ml milliliter millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week, month, year, \
    deg degree, rad radian, dollar, cent, am, pm, unit";
/// Text that starts with one of these words changes the value of the number before it, so it is not a unit.
const FACTOR_WORDS: &str = "hundred thousand million billion trillion dozen half halve third fourth fifth tenth hundredth \
    thousandth squared cubed factorial pi i e";
/// Text that contains one of these words is a statement or a second answer, so it is not a unit.
const CLAUSE_WORDS: &str = "or and not is are if than least most";

/// A possibly compound unit, stored as the indices into [`KNOWN_UNITS`] of the parts that are known.
pub struct Unit(Vec<usize>);

impl Unit {
    /// Parses `latex`, which starts with a command such as `\text`. If its text starts with a space, which is how MATH
    /// writes units, unknown words are accepted. Otherwise every word must be a known unit.
    pub fn parse(latex: &str) -> Option<Self> {
        let plain = pattern!(r"\\[A-Za-z]+").replace_all(latex, " ").to_lowercase().replace('.', "");
        let words: Vec<&str> = plain.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).collect();
        let is_in = |list: &str, word: &str| {
            list.split_whitespace().any(|known| known == word || word.strip_suffix('s') == Some(known))
        };
        let is_clause = words.iter().any(|word| CLAUSE_WORDS.split(' ').any(|clause| clause == *word));
        if is_clause || words.first().is_some_and(|word| is_in(FACTOR_WORDS, word)) {
            return None;
        }
        let known: Vec<usize> = words
            .iter()
            .filter_map(|word| KNOWN_UNITS.split(',').position(|spellings| is_in(spellings, word)))
            .collect();
        let is_spaced = latex.split_once('{').is_some_and(|(_, text)| text.starts_with(' '));
        (is_spaced || known.len() == words.len()).then_some(Self(known))
    }

    /// Returns false only if the two contain known units that differ.
    pub fn may_equal(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(ours, theirs)| ours == theirs)
    }
}
