//! The words after an answer: whether they are a unit, and whether two units may be the same.

/// Each unit's spellings, without a plural's `s`.
const KNOWN: &str = "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, \
    in inch inche, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, \
    ml milliliter millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week, month, year, \
    deg degree, rad radian, dollar, cent, am, pm, unit";
/// As the first word, these change the number before them.
const FACTORS: &str = "hundred thousand million billion trillion dozen half halve third fourth fifth tenth hundredth \
    thousandth squared cubed factorial pi i e";
/// Anywhere, these make a statement, or a second answer.
const CLAUSES: &str = "or and not is are if than least most";

/// The known units that it is made of, as indices into [`KNOWN`].
pub struct Unit(Vec<usize>);

impl Unit {
    /// `latex` opens with a command for text. Unless that text starts with a space, which is how MATH writes units,
    /// only known units count.
    pub fn parse(latex: &str) -> Option<Self> {
        let plain = pattern!(r"\\[A-Za-z]+").replace_all(latex, " ").to_lowercase().replace('.', "");
        let words: Vec<&str> = plain.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).collect();
        let is_in = |list: &str, word: &str| {
            list.split_whitespace().any(|known| known == word || word.strip_suffix('s') == Some(known))
        };
        let is_clause = words.iter().any(|word| CLAUSES.split(' ').any(|clause| clause == *word));
        if is_clause || words.first().is_some_and(|word| is_in(FACTORS, word)) {
            return None;
        }
        let known: Vec<usize> =
            words.iter().filter_map(|word| KNOWN.split(',').position(|spellings| is_in(spellings, word))).collect();
        let is_spaced = latex.split_once('{').is_some_and(|(_, text)| text.starts_with(' '));
        (is_spaced || known.len() == words.len()).then_some(Self(known))
    }

    /// Any two may, but for known ones that differ.
    pub fn may_equal(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(ours, theirs)| ours == theirs)
    }
}
