name: A wrong verdict, or another bug
description: hangdoctor named the wrong state, cause, rank or line, could not tell, or failed.
body:
  - type: textarea
    id: bundle
    attributes:
      label: The bundle
      description: >
        Drag the hangdoctor-*.zip here; the report's last line names it. The bundle alone gives the same verdict, so it is
        usually all that a fix needs. It holds your job's structure, such as file and function names, and its contents.txt
        lists all the text in it: read that first. To hide host and user names, run
        `hangdoctor analyze BUNDLE --anonymize -o NEW.zip`. Do not attach a bundle that was made with `--full`.
        If no bundle was written, paste the output of `hangdoctor check`.
    validations:
      required: true
  - type: textarea
    id: expected
    attributes:
      label: What the job was really doing
      description: Was it hung, slow or healthy? If you found the cause, say what it was and how you found it.
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: The command, and what it printed
      description: Your terminal may show more of the job's text than the bundle does, so read this before you post it.
      render: text
  - type: input
    id: version
    attributes:
      label: Version
      description: The output of `hangdoctor --version`.
