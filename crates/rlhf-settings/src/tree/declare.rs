//! How a setting is declared. One declaration gives its type, default, description and valid range, and says which
//! runs use it and whether a resumed run may change it.

use anyhow::Result;
use serde_json::Value;

/// A struct of settings, which can be set and listed by dotted key.
pub trait Section {
    /// Sets the setting at `key`. Returns false if there is no such setting.
    fn set(&mut self, key: &str, value: &Value) -> Result<bool>;

    fn entries(&self) -> Vec<Entry>;
}

/// One setting, with its current value.
pub struct Entry {
    pub key: String,
    pub value: Value,
    pub about: &'static str,
    pub(crate) usage: Usage,
}

impl Entry {
    pub fn on_resume(&self) -> OnResume {
        self.usage.on_resume.unwrap_or(OnResume::Fixed)
    }

    pub(crate) fn is_used_by(&self, command: Command) -> bool {
        self.usage.used_by.unwrap_or(SCORING_COMMANDS).contains(&command)
    }

    /// Moves the entry into a section. It inherits whatever the section declares and it does not.
    pub(crate) fn nested(self, name: &str, section: &Usage) -> Self {
        let usage = Usage {
            used_by: self.usage.used_by.or(section.used_by),
            conditions: [&section.conditions[..], &self.usage.conditions].concat(),
            on_resume: self.usage.on_resume.or(section.on_resume),
        };
        Self { key: format!("{name}.{}", self.key), usage, ..self }
    }
}

/// The attributes of a setting or a section; see [`section`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    pub used_by: Option<&'static [Command]>,
    pub conditions: Vec<Condition>,
    pub on_resume: Option<OnResume>,
}

/// Whether a resumed run may give a setting another value than it started with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnResume {
    /// Another value makes it another run, which may still branch off a checkpoint of this one.
    Fixed,
    /// A checkpoint's weights or position in the data depend on it, so not even a branch may change it.
    FixedEvenInBranch,
    /// It sets the run's length or where it runs, or changes nothing that has been learned.
    MayChange,
    /// It belongs to one invocation, and is left out of the run's `config.yaml`.
    NotStored,
}

/// The commands that read settings. `Train` covers every objective.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Command {
    #[default]
    Train,
    Rollout,
    Eval,
    Serve,
    Chat,
}

pub(crate) const TRAINING: &[Command] = &[Command::Train];
pub(crate) const SCORING_COMMANDS: &[Command] = &[Command::Train, Command::Rollout, Command::Eval];
pub(crate) const EVERY_COMMAND: &[Command] =
    &[Command::Train, Command::Rollout, Command::Eval, Command::Serve, Command::Chat];

/// The facts about the model, the data and the hardware that help to decide which settings apply.
#[derive(Clone, Debug, Default)]
pub struct RunFacts {
    pub command: Command,
    /// Whether the training rows hold stored responses.
    pub is_offline: bool,
    /// Whether the model samples at all, in training or in validation.
    pub samples: bool,
    pub validates: bool,
    /// Whether any row needs a score from a reward.
    pub computes_rewards: bool,
    /// Whether a plugin comes from a library or a Python file, so that its calls have a time limit.
    pub has_external_plugins: bool,
    /// The name of the advantage estimator, in PPO.
    pub estimator: Option<String>,
    pub has_critic: bool,
    pub has_reference: bool,
    pub has_teacher: bool,
    pub actor_is_moe: bool,
    pub critic_is_moe: bool,
    pub has_chat_template: bool,
    pub template_reads_clock: bool,
    /// Whether a tracker is on that names its runs, as W&B and SwanLab do.
    pub has_remote_tracker: bool,
    pub is_on_gpu: bool,
    pub world_size: usize,
    pub shards_gradients: bool,
}

/// The run that a [`Condition`] is asked about, and the setting that it is asked for.
pub(crate) struct RunView<'a> {
    pub settings: &'a super::Settings,
    pub facts: &'a RunFacts,
    pub key: &'a str,
}

/// `Err` holds the reason why a setting does not apply, worded to follow "since".
pub(crate) type Applies = Result<(), String>;

pub(crate) type Condition = fn(&RunView) -> Applies;

pub(crate) fn only_if(applies: bool, reason_if_not: &str) -> Applies {
    if applies { Ok(()) } else { Err(reason_if_not.into()) }
}

/// Declares a struct of settings. A setting is written as
///
/// ```text
/// /// Its line in the manual.
/// #[used_by(COMMANDS)]
/// #[applies(condition, ...)]
/// #[on_resume(MayChange)]
/// name: Type = default => range;
/// ```
///
/// The attributes and the range are optional, and come in this order. A setting inherits the attributes of its section.
/// With none, training, `rollout` and `eval` always use it, and it is [fixed](OnResume::Fixed) on resume.
///
/// After the settings, `..name: Type = default;` takes in another struct's settings without a prefix, and
/// `sections { name: Type; }` nests other structs, each with optional attributes.
macro_rules! section {
    (
        $name:ident {$(
            $(#[doc = $about:literal])+
            $(#[used_by($commands:expr)])?
            $(#[applies($($condition:expr),+)])?
            $(#[on_resume($on_resume:ident)])?
            $field:ident: $type:ty = $default:expr $(=> $range:ident)?;
        )*}
        $(..$flat:ident: $flat_type:ty = $flat_default:expr;)?
        $(sections {$(
            $(#[used_by($section_commands:expr)])?
            $(#[applies($($section_condition:expr),+)])?
            $(#[on_resume($section_on_resume:ident)])?
            $section:ident: $section_type:ty;
        )+})?
    ) => {
        #[derive(Clone, Debug)]
        pub struct $name {
            $($(#[doc = $about])+ pub $field: $type,)*
            $(pub $flat: $flat_type,)?
            $($(pub $section: $section_type,)+)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* $($flat: $flat_default,)? $($($section: Default::default(),)+)? }
            }
        }

        impl $crate::tree::declare::Section for $name {
            fn set(&mut self, key: &str, given: &serde_json::Value) -> anyhow::Result<bool> {
                $(if key == stringify!($field) {
                    self.$field = $crate::value::Setting::read(given)?;
                    $($crate::value::check_range(&$crate::value::Setting::write(&self.$field), $range)?;)?
                    return Ok(true);
                })*
                $(if self.$flat.set(key, given)? {
                    return Ok(true);
                })?
                $($(if let Some(rest) = key.strip_prefix(concat!(stringify!($section), ".")) {
                    return self.$section.set(rest, given);
                })+)?
                Ok(false)
            }

            fn entries(&self) -> Vec<$crate::tree::declare::Entry> {
                let own = [$($crate::tree::declare::Entry {
                    key: stringify!($field).into(),
                    value: $crate::value::Setting::write(&self.$field),
                    about: concat!($($about),+).trim(),
                    usage: $crate::tree::declare::usage!([$($commands)?] [$($($condition),+)?] [$($on_resume)?]),
                }),*];
                own.into_iter()
                    $(.chain(self.$flat.entries()))?
                    $($(.chain({
                        let usage = $crate::tree::declare::usage!(
                            [$($section_commands)?] [$($($section_condition),+)?] [$($section_on_resume)?]
                        );
                        self.$section.entries().into_iter().map(move |entry| entry.nested(stringify!($section), &usage))
                    }))+)?
                    .collect()
            }
        }
    };
}
pub(crate) use section;

/// Builds a [`Usage`] from the three optional attributes.
macro_rules! usage {
    ([$($commands:expr)?] [$($condition:expr),*] [$($on_resume:ident)?]) => {
        $crate::tree::declare::Usage {
            used_by: None$(.or(Some($commands as &'static [$crate::tree::declare::Command])))?,
            conditions: vec![$($condition),*],
            on_resume: None$(.or(Some($crate::tree::declare::OnResume::$on_resume)))?,
        }
    };
}
pub(crate) use usage;

/// Declares an enum of a setting's values, with each one's name and any other spellings.
macro_rules! choices {
    ($name:ident { $($variant:ident = $text:literal $(| $other:literal)*),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $name {
            $($variant),+
        }

        impl $crate::value::Setting for $name {
            fn read(given: &serde_json::Value) -> anyhow::Result<Self> {
                match $crate::value::text(given).to_lowercase().as_str() {
                    $($text $(| $other)* => Ok(Self::$variant),)+
                    _ => anyhow::bail!("it must be one of {}", [$($text),+].join(", ")),
                }
            }

            fn write(&self) -> serde_json::Value {
                match self {
                    $(Self::$variant => $text.into()),+
                }
            }
        }
    };
}
pub(crate) use choices;
