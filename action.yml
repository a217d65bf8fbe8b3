name: dlc-matrix
description: Plan a matrix of framework versions, run a part of it on a GPU runner, or merge the parts into one verdict

inputs:
  step:
    description: '"plan", "run" or "report"; each is for a job of its own'
    required: true
  file:
    description: The matrix, from the top of the repository
    default: matrix.toml
  cells:
    description: Tables, ids or globs, with spaces between. For "run", the cells of one of the plan's jobs
    default: ""
  name:
    description: For "run", the name of that job
    default: all
  jobs:
    description: For "plan", how many jobs to make. By default there is one for each framework layer
    default: ""
  cover:
    description: For "plan", "pairs" for the reduced grid or "all" for the full one. By default the matrix decides
    default: ""
  budget:
    description: For "run", the GPU time that the job may spend, such as "10m". By default there is no limit
    default: ""
  upgrade:
    description: For "plan", move the lock to the newest releases. For "run", bisect what that broke
    default: "false"
  allow-forks:
    description: Let a pull request from a fork run on a self-hosted runner, and so be root on its machine
    default: "false"
  artifact:
    description: Starts the names of the artifacts. A workflow with two matrices needs two
    default: matrix
  package:
    description: Where pip gets dlc-matrix. By default it is this action's own copy
    default: ""

outputs:
  matrix:
    description: From "plan", the value for a job's strategy.matrix
    value: ${{ steps.plan.outputs.matrix }}
  count:
    description: From "plan", the number of jobs. GitHub refuses a matrix of none
    value: ${{ steps.plan.outputs.count }}

runs:
  using: composite
  steps:
    - name: Check the inputs
      id: check
      shell: bash
      env:
        STEP: ${{ inputs.step }}
        FILE: ${{ inputs.file }}
        ARTIFACT: ${{ inputs.artifact }}
        ALLOW_FORKS: ${{ inputs.allow-forks }}
        SOURCE: ${{ github.event.pull_request.head.repo.full_name || github.event.workflow_run.head_repository.full_name }}
      run: |
        if [[ ! $STEP =~ ^(plan|run|report)$ || ! $ARTIFACT =~ ^[A-Za-z0-9_]+$ || $FILE == *$'\n'* ]]; then
          echo '::error::step must be plan, run or report; artifact takes letters, digits and _'
          exit 2
        fi
        # A fork that has been deleted has no name.
        [[ $GITHUB_EVENT_NAME == pull_request* || $GITHUB_EVENT_NAME == workflow_run ]] || SOURCE=$GITHUB_REPOSITORY
        if [[ $SOURCE != "$GITHUB_REPOSITORY" && $RUNNER_ENVIRONMENT != github-hosted && $ALLOW_FORKS != true ]]; then
          echo "::error::a fork's code gets no self-hosted runner; read it, then run the workflow by hand on its commit"
          exit 2
        fi
        # Outside the checkout, which is the code under test.
        work=$RUNNER_TEMP/dlc-matrix/$ARTIFACT-$STEP
        # A cache is restored only to the path that it was saved from, so every step uses the same one.
        history=$RUNNER_TEMP/dlc-matrix/$ARTIFACT-history
        rm -rf "$work" "$history"
        mkdir -p "$work/plan" "$work/shards" "$history"
        {
          echo "work=$work"
          echo "history=$history"
          echo "cache=dlc-matrix-history-$ARTIFACT-$(cksum <<< "$FILE" | tr ' ' -)-"
          echo "lock=${FILE%.*}.lock"
          echo "bin=$RUNNER_TEMP/dlc-matrix/venv/bin"
        } >> "$GITHUB_OUTPUT"

    - name: Look for Python
      id: python
      shell: bash
      run: |
        for python in python3 python3.{14,13,12,11}; do
          if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "python-path=$python" >> "$GITHUB_OUTPUT"
            break
          fi
        done

    # It must update the environment, because on a self-hosted runner its Python needs LD_LIBRARY_PATH.
    - name: Download Python
      id: download
      if: steps.python.outputs.python-path == ''
      continue-on-error: true # the next step gives the fix
      uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
      with:
        python-version: "3.12"

    - name: Install dlc-matrix
      id: install
      shell: bash
      env:
        BIN: ${{ steps.check.outputs.bin }}
        PACKAGE: ${{ inputs.package || github.action_path }}
        PYTHON: ${{ steps.python.outputs.python-path || steps.download.outputs.python-path }}
      run: |
        [[ -x $BIN/dlc-matrix ]] && exit
        if [[ -z $PYTHON ]]; then
          echo '::error::no Python could be downloaded for this runner; install Python 3.11 or later with its venv module'
          exit 3
        fi
        "$PYTHON" -m venv --clear "${BIN%/bin}"
        exec "$BIN/python" -m pip install --quiet --disable-pip-version-check -- "$PACKAGE"

    - name: Restore the history and the durations of earlier runs
      if: inputs.step != 'run'
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.check.outputs.history }}
        key: ${{ steps.check.outputs.cache }}${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.check.outputs.cache }}

    - name: Lock and plan
      id: plan
      if: inputs.step == 'plan'
      shell: bash
      env:
        BIN: ${{ steps.check.outputs.bin }}
        WORK: ${{ steps.check.outputs.work }}
        LOCK: ${{ steps.check.outputs.lock }}
        FILE: ${{ inputs.file }}
        CELLS: ${{ inputs.cells }}
        JOBS: ${{ inputs.jobs }}
        COVER: ${{ inputs.cover }}
        HISTORY: ${{ steps.check.outputs.history }}
        UPGRADE: ${{ inputs.upgrade }}
      run: |
        read -rd '' -a cells <<< "$CELLS" || true
        upgrade=()
        if [[ $UPGRADE == true ]]; then upgrade=(--upgrade); fi
        if [[ -f $LOCK ]]; then cp -- "$LOCK" "$WORK/plan/committed.lock"; fi
        # Exit 1 is a cell whose packages conflict. Its job reports that, and the other cells still run.
        matrix() { "$BIN/dlc-matrix" "$1" --file="$FILE" "${@:2}" "${cells[@]}" || [[ $? == 1 ]]; }
        matrix lock --strict "${upgrade[@]}"
        if [[ -f $LOCK ]]; then cp -- "$LOCK" "$WORK/plan/matrix.lock"; fi
        durations=()
        if compgen -G "$HISTORY/run-*.json" > /dev/null; then
          cp -R -- "$HISTORY" "$WORK/plan/history"
          durations=(--durations="$HISTORY")
        fi
        matrix plan --github ${COVER:+"--cover=$COVER"} ${JOBS:+"--jobs=$JOBS"} "${durations[@]}" > "$WORK/plan/jobs.json"
        count=$("$BIN/python" -I -c 'import json, sys; print(len(json.load(sys.stdin)["include"]))' < "$WORK/plan/jobs.json")
        # The verdict needs the axes of the cells that were left out. With no cells, only --github gives a plan.
        if [[ $count == 0 ]]; then
          cp -- "$WORK/plan/jobs.json" "$WORK/plan/cells.json"
        else
          matrix plan --json ${COVER:+"--cover=$COVER"} > "$WORK/plan/cells.json"
        fi
        {
          echo "matrix=$(cat "$WORK/plan/jobs.json")"
          echo "count=$count"
        } >> "$GITHUB_OUTPUT"

    - name: Keep the plan and its lock
      if: inputs.step == 'plan'
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.artifact }}-plan
        path: ${{ steps.check.outputs.work }}/plan
        if-no-files-found: error
        overwrite: true

    - name: Get the plan and its lock
      if: inputs.step != 'plan'
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        name: ${{ inputs.artifact }}-plan
        path: ${{ steps.check.outputs.work }}/plan

    - name: Run the cells
      id: run
      if: inputs.step == 'run'
      shell: bash
      env:
        BIN: ${{ steps.check.outputs.bin }}
        WORK: ${{ steps.check.outputs.work }}
        LOCK: ${{ steps.check.outputs.lock }}
        FILE: ${{ inputs.file }}
        CELLS: ${{ inputs.cells }}
        BUDGET: ${{ inputs.budget }}
      run: |
        read -rd '' -a cells <<< "$CELLS" || true
        if [[ -f $WORK/plan/matrix.lock ]]; then cp -- "$WORK/plan/matrix.lock" "$LOCK"; fi
        if [[ -d $WORK/plan/history ]]; then mkdir "$WORK/reports" && mv -- "$WORK/plan/history" "$WORK/reports"; fi
        # exec, since the runner signals a cancel to the step's first process alone.
        exec "$BIN/dlc-matrix" run --strict --locked --file="$FILE" --out="$WORK/reports" \
          ${BUDGET:+"--budget=$BUDGET"} "${cells[@]}"

    - name: Bisect what the upgrade broke
      if: ${{ failure() && steps.run.outcome == 'failure' && inputs.upgrade == 'true' }}
      shell: bash
      env:
        BIN: ${{ steps.check.outputs.bin }}
        WORK: ${{ steps.check.outputs.work }}
        FILE: ${{ inputs.file }}
        CELLS: ${{ inputs.cells }}
      run: |
        read -rd '' -a cells <<< "$CELLS" || true
        if [[ ! -f $WORK/plan/committed.lock ]]; then
          echo '::notice::commit a matrix.lock that passes, and a failed upgrade is bisected against it'
          exit
        fi
        exec "$BIN/dlc-matrix" bisect --github --strict --locked --file="$FILE" --out="$WORK/reports" \
          --good="$WORK/plan/committed.lock" "${cells[@]}"

    - name: Remove what a killed run left
      if: ${{ always() && inputs.step == 'run' && steps.install.outcome == 'success' }}
      shell: bash
      env:
        BIN: ${{ steps.check.outputs.bin }}
      run: exec "$BIN/dlc-matrix" clean --leftovers

    - name: Pack the reports
      id: pack
      if: ${{ always() && inputs.step == 'run' && steps.install.outcome == 'success' }}
      shell: bash
      env:
        WORK: ${{ steps.check.outputs.work }}
        NAME: ${{ inputs.name }}
      # In one archive, since GitHub refuses a whole artifact for a colon in the name of one file that a test left.
      run: |
        name=${NAME//[^A-Za-z0-9._+-]/_}
        if [[ -d $WORK/reports/cells ]]; then
          tar -C "$WORK/reports" --exclude=./history -czf "$WORK/shards/$name.tar.gz" .
          echo "name=$name" >> "$GITHUB_OUTPUT"
        fi

    - name: Keep the reports of this job
      if: ${{ always() && steps.pack.outputs.name != '' }}
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.artifact }}-shard-${{ steps.pack.outputs.name }}
        path: ${{ steps.check.outputs.work }}/shards
        compression-level: 0
        overwrite: true

    - name: Get the reports of every job
      if: inputs.step == 'report'
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: ${{ inputs.artifact }}-shard-*
        path: ${{ steps.check.outputs.work }}/shards
        merge-multiple: true

    - name: Give the verdict
      id: report
      if: inputs.step == 'report'
      shell: bash
      env:
        BIN: ${{ steps.check.outputs.bin }}
        WORK: ${{ steps.check.outputs.work }}
        FILE: ${{ inputs.file }}
        HISTORY: ${{ steps.check.outputs.history }}
      run: |
        shopt -s nullglob
        for archive in "$WORK"/shards/*.tar.gz; do
          mkdir "${archive%.tar.gz}"
          tar -C "${archive%.tar.gz}" -xzf "$archive"
        done
        mkdir "$WORK/reports"
        mv -- "$HISTORY" "$WORK/reports/history"
        code=0
        "$BIN/dlc-matrix" report --github --file="$FILE" --plan="$WORK/plan/cells.json" --out="$WORK/reports" \
          "$WORK/shards" || code=$?
        cp -R -- "$WORK/reports/history" "$HISTORY"
        # GitHub refuses these names, so such files stay in their job's own artifact.
        find "$WORK/reports" -depth -name $'*[":<>|*?\r\n]*' -exec rm -rf -- {} +
        exit "$code"

    - name: Save the history and the durations for later runs
      if: ${{ !cancelled() && (steps.report.outcome == 'success' || steps.report.outcome == 'failure') }}
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.check.outputs.history }}
        key: ${{ steps.check.outputs.cache }}${{ github.run_id }}-${{ github.run_attempt }}

    - name: Keep the merged reports
      if: ${{ !cancelled() && (steps.report.outcome == 'success' || steps.report.outcome == 'failure') }}
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.artifact }}-reports
        path: ${{ steps.check.outputs.work }}/reports
        overwrite: true
